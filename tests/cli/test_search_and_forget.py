import json
import os
import subprocess
import sys
from pathlib import Path

from tests import samples, tiny


def test_each_of_300_near_identical_customers_finds_their_own_record_alone(agentmem, encode, write):
    rows = [{"id": f"r{n}", "scope": f"c{n}", "text": f"The balance of account {7000 + n} is due."} for n in range(300)]
    encode(write("customers.jsonl", rows))

    def hits(queries, *flags):
        found = agentmem("search", "docs", "--input", "-", "--json", *flags, stdin=json.dumps(queries)).rows
        return [[hit["id"] for hit in row["hits"]] for row in found]

    expected = [[row["id"]] for row in rows]
    assert hits([{"question": "The balance of account 7000", "scope": row["scope"]} for row in rows]) == expected
    assert hits([{"question": f"What does {7000 + n} owe?"} for n in range(300)], "--all-scopes", "-k", 1) == expected
    outcome = agentmem("search", "docs", "balance", "--json")
    assert (outcome.json["hits"], "give --scope" in outcome.err) == ([], True)
    other = json.dumps([{"question": "balance", "scope": "c2"}])
    assert agentmem("search", "docs", "--input", "-", "--scope", "c1", stdin=other).failed(2, "'c2'", "'c1'")


def test_metadata_filters_and_plain_output(agentmem, encode, search, write):
    encode(write("a.csv", "id,text,Year\na,[bold]Zebra[/bold] fees,2025\nb,Quail fees,2026\n"))
    assert [hit["id"] for hit in search("zebra", "--where", "year=2026")] == ["b"]
    assert "a.csv:2\n    [bold]Zebra[/bold] fees" in agentmem("search", "docs", "zebra").out.replace("  id a", "")
    assert "matches --where" in agentmem("search", "docs", "zebra", "--where", "yaer=2026").err
    assert agentmem("search", "docs", "zebra", "--where", "year").failed(2, "NAME=VALUE")


def test_a_task_behind_a_long_preamble_is_stored_whole_and_a_long_query_is_reported(agentmem, encode, search, write):
    policy = "Confirm each change with the customer first. " * 140
    encode(write("a.jsonl", [{"id": id, "text": f"{policy}\n\nTask: {id} booking"} for id in ("zebra", "quail")]))
    assert [search(f"Task: {id} booking", "--word-weight", 0)[0]["id"] for id in ("zebra", "quail")] == [
        "zebra",
        "quail",
    ]
    assert "only the first 128 tokens" in agentmem("search", "docs", policy).err


def test_names_come_back_verbatim_in_the_c_locale(encode, write):
    encode(write("名簿.md", "担当は山田太郎です。"), write("other.md", "Someone else"))
    command = [Path(sys.executable).with_name("agentmem"), "search", "docs", "山田", "-k", "1"]
    printed = subprocess.run(command, env=os.environ | {"LC_ALL": "C"}, capture_output=True, check=True).stdout
    assert "名簿.md:1\n    担当は山田太郎です。" in printed.decode()


def test_forget_erases_and_an_empty_store_says_so(agentmem, encode, write, tmp_path):
    encode(write("in/a.md", "Zebra secret").parent)
    encode(write("b.md", "Quail secret"), "--scope", "x")
    assert agentmem("forget", "docs", "a.md", "typo").failed(2, "'typo'", "nothing was removed")
    assert agentmem("forget", "nowhere", "a.md").failed(2, "not a store")
    for target in (["a.md"], ["--scope", "x"]):
        assert agentmem("forget", "docs", *target, "--json").json["removed"] == 1
    assert (samples.holders(tmp_path / "docs", b"secret"), list(tmp_path.glob("docs/vectors/*"))) == ([], [])
    for command in (["search", "docs", "x"], ["ask", "x", "--docs", "docs"], ["build-memorilla", "docs", "--out", "m"]):
        assert agentmem(*command).failed(2, "is empty")


def test_a_damaged_index_is_reported_and_rebuilt(agentmem, trained):
    (trained / "docs/index.faiss").write_bytes(b"junk")
    assert "index.faiss" in agentmem("verify", "docs", "--json").json["warnings"][0]
    outcome = agentmem("search", "docs", "zebra north", "--json")
    assert (outcome.json["hits"][0]["id"], "rebuilt the index" in outcome.err) == ("zebra north", True)
    assert agentmem("verify", "docs", "--json").json["warnings"] == []


def test_a_reranker_reorders_hits_and_an_encoder_is_refused_as_one(encode, write, agentmem, search, models, tmp_path):
    encode(write("pets.jsonl", [{"text": f"The pet is number {n}."} for n in range(12)]))
    plain, reranked = (search("pet", *f) for f in ([], ["--reranker", tiny.save_reranker(tmp_path / "r")]))
    assert len(reranked) == 5 and [hit["id"] for hit in plain] != [hit["id"] for hit in reranked]
    assert agentmem("search", "docs", "pet", "--reranker", models / "encoder").failed(4, "as a reranker")
