from itertools import permutations
from pathlib import Path

import pytest

from tests import logs, samples

PARTS = {"a": ["zebra", "quail", "both"], "b": ["viper", "both"], "c": ["koala"]}


def documents(*ids, **fields):
    return [{"id": id, "text": f"The {id} pen opens at six.", "wing": id[0], **fields} for id in ids]


@pytest.fixture
def shard(encode, write):
    def call(name, records, *flags):
        assert encode(write(f"{name}.jsonl", records), *flags, out=name).code == 0

    return call


@pytest.fixture
def shards(shard):
    for name, ids in PARTS.items():
        shard(name, documents(*ids))


@pytest.fixture
def merge(agentmem):
    return lambda *arguments, out="docs": agentmem("merge", *arguments, "--out", out, "--json")


def test_any_order_gives_the_store_that_one_job_would(shards, shard, merge, agentmem, search, encode):
    shard("whole", documents("zebra", "quail", "both", "viper", "koala"))
    expected, hits = agentmem("inspect", "whole", "--json").json["content_hash"], []
    for order in permutations(PARTS):
        out = "".join(order)
        assert merge(*order, out=out).json["added"] == 5
        assert agentmem("inspect", out, "--json").json["content_hash"] == expected
        hits.append(search("viper pen", store=out))
    assert all(found == hits[0] for found in hits) and agentmem("verify", "abc").code == 0
    assert {hit["id"]: hit["cosine"] for hit in hits[0]} == pytest.approx(
        {hit["id"]: hit["cosine"] for hit in search("viper pen", store="whole")}, abs=1e-5
    )
    assert [hit["id"] for hit in search("x", "--where", "wing=k", store="abc")] == ["koala"]
    assert encode("c.jsonl", out="abc").json["unchanged"] == 1


def test_merging_again_updates_and_prunes(shards, shard, merge, contents, search):
    assert (merge(*PARTS, "--check").code, Path("docs").exists()) == (3, False)
    merge(*PARTS)
    before = contents(Path("docs"))
    assert (merge(*PARTS).json["unchanged"], merge(*PARTS, "--check").code, contents(Path("docs"))) == (5, 0, before)
    shard("b", documents("viper", text="It is shut."))
    assert merge("a", "b").json == {"kind": "document-store", "added": 0, "updated": 1, "unchanged": 3, "removed": 0}
    assert search("shut")[0]["text"] == "It is shut."
    assert merge("c", "--prune").failed(2, "4 of 5", "--force")
    assert merge("a", "b", "--prune").json["removed"] == 1
    assert not samples.holders(Path("docs"), b"koala")


def test_stores_that_do_not_agree_are_refused_and_nothing_is_written(shards, shard, merge, rules, route):
    shard("rival", documents("zebra", text="Another."))
    shard("finer", documents("lynx"), "--chunk-tokens", 16)
    shard("scoped", documents("zebra"), "--scope", "acme")
    route(["A fact."], "--keep-all")
    for inputs, words in {
        ("a", "rival"): "'zebra'",
        ("a", "scoped"): "'zebra'",
        ("a", "finer"): "--chunk-tokens",
        ("a", "rules"): "one kind",
        ("a", "facts"): "fact-store",
        ("a", "nowhere"): "nowhere",
    }.items():
        assert merge(*inputs).failed(2, words) and not Path("docs").exists()
    assert merge("a", "b", out="a").failed(2, "cannot be an input")
    assert merge("scoped", out="a").failed(2, "scope") and merge("finer", out="a").failed(2, "--chunk-tokens")


def test_guideline_stores_merge_and_a_review_that_stays_behind_is_named(mine, write, merge, exported, agentmem):
    paths = [
        write("ship.jsonl", [logs.shipping(1), logs.shipping(2)]),
        write("print.jsonl", logs.twice(logs.printing(7))),
    ]
    for path in paths:
        mine(path, out=path.stem)
    mine(*paths)
    assert merge("ship", "print", out="one").json["guidelines"] == 2
    assert merge("ship", "print", "--check", out="one").code == 0
    agentmem("review", "ship", exported(store="ship")[0]["id"], "--reject")
    assert "review.yaml are not merged" in merge("print", "ship", out="two").err
    assert exported(store="one") == exported() and exported(store="two") == exported()[1:]
    agentmem("review", "two", "--pending", "--approve")
    assert exported(store="two") == exported()
