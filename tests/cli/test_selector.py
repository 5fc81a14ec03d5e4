"""`build-memorilla --variant tokens`, and answering with its module."""

import json
import shutil
from pathlib import Path

import pytest

from agentmem_cli.main import run
from agentmem_stores.artifact import read_artifact
from agentmem_stores.collection.reading import Collection
from tests.random_state import unchanged_random_state

MODULE = ["--docs", "docs", "--memorilla", "tokens.safetensors", "--max-new-tokens", 3, "--json"]


@pytest.fixture
def build(agentmem, trained, brief):
    def call(*flags, out="tokens.safetensors"):
        return agentmem("build-memorilla", "docs", "--out", out, *brief, "--json", *flags)

    return call


@pytest.fixture(scope="session")
def selector_once(once, trained_once, brief):
    def fill(folder):
        shutil.copytree(trained_once / "docs", folder / "docs")
        flags = ["--out", "tokens.safetensors", "--variant", "tokens", "--soft-tokens", "8"]
        assert run(["build-memorilla", "docs", *flags, *brief]) == 0

    return once("selector", fill) / "tokens.safetensors"


@pytest.fixture
def selector(trained, selector_once):
    """The working folder also has `tokens.safetensors`, a selector of eight soft tokens."""
    shutil.copy(selector_once, trained)


def test_a_build_is_repeatable_and_measured_against_the_best_sentence(build):
    with unchanged_random_state():
        outcome = build("--variant", "tokens")
    assert set(outcome.json["control"]) == {"soft", "wrong", "passage", "rag", "sentence"}
    assert "restated" not in outcome.json["trained_on"]
    assert build("--variant", "tokens").json["status"] == "unchanged"
    build("--variant", "tokens", out="again.safetensors")
    assert Path("again.safetensors").read_bytes() == Path("tokens.safetensors").read_bytes()


def test_eval_holds_right_and_wrong_soft_tokens_to_one_length(agentmem, selector, write):
    rows = [{"question": f"The {id} pen?", "pattern": "e", "doc_ids": [id]} for id in ("zebra north", "lynx east")]
    agentmem("eval", "--input", write("q.jsonl", rows), *MODULE, "--mode", "soft", "--report", "r.json")
    report = json.loads(Path("r.json").read_text())
    tokens = {name: figures["memory_tokens"] for name, figures in report["conditions"].items()}
    assert 0 < tokens["soft"] == tokens["wrong"] < tokens["passage"]
    assert 0 < tokens["sentence"] <= tokens["passage"]
    for right, wrong in zip(report["answers"]["soft"], report["answers"]["wrong"], strict=True):
        assert right["sources"] and wrong["sources"]
        assert not set(right["sources"]) & set(wrong["sources"])


def test_the_best_sentence_needs_no_module(agentmem, trained, models, write):
    text = "The gate is green. The okapi sleeps in barn nine. The shop sells maps."
    agentmem("encode-docs", write("park.txt", text), "--out", "park", "--encoder", models / "encoder")
    ask = ["ask", "Which barn has the okapi?", "--docs", "park", "--model", models / "model", "--max-new-tokens", 3]
    sentence = agentmem(*ask, "--mode", "sentence", "--json").json
    assert (sentence["mode"], sentence["sources"]) == ("sentence", ["park.txt"])
    agentmem("encode-docs", write("park.txt", "The okapi sleeps in barn nine."), "--out", "park")
    whole = agentmem(*ask, "--mode", "rag", "--json").json
    assert (sentence["prompt_tokens"], sentence["answer"]) == (whole["prompt_tokens"], whole["answer"])


def test_sentences_are_encoded_once_and_their_vectors_are_erased_with_them(agentmem, trained, models):
    ask = ["ask", "The zebra north pen?", "--docs", "docs", "--model", models / "model", "--mode", "sentence", "--json"]
    with Collection(Path("docs")) as store:
        folder = store.cache.folder
    before, first = set(folder.glob("*")), agentmem(*ask, "--max-new-tokens", 3).json
    kept = {path: path.stat().st_ino for path in set(folder.glob("*")) - before}
    assert len(kept) == 3
    assert agentmem(*ask, "--max-new-tokens", 3).json["answer"] == first["answer"]
    assert {path: path.stat().st_ino for path in kept} == kept  # a write would have replaced the file
    agentmem("forget", "docs", first["sources"][0])
    assert not any(path.exists() for path in kept)


def test_a_selector_reads_only_its_scope(agentmem, selector, models, write):
    records = [{"id": scope, "text": f"The key of {scope} is here.", "scope": scope} for scope in ("a", "b")]
    agentmem("encode-docs", write("keys.jsonl", records), "--out", "keys", "--encoder", models / "encoder")
    ask = ["ask", "The key of b?", *MODULE[2:], "--docs", "keys", "--mode", "soft"]
    assert agentmem(*ask, "--scope", "a").json["sources"] == ["a"]
    assert agentmem(*ask).json["sources"] == []


def test_training_goes_on_from_a_selector(build, selector):
    build("--from", "tokens.safetensors", out="more.safetensors")
    before, after = (read_artifact(Path(name)) for name in ("tokens.safetensors", "more.safetensors"))
    assert (after.manifest["shape"], after.manifest["usage"]) == (before.manifest["shape"], before.manifest["usage"])
    assert (after.tensors["closing"] != before.tensors["closing"]).any()


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--shortlist", 0], "--shortlist"),
        (["--cosine-weight", 3], "drop --cosine-weight"),
        (["--qa", "abstract.jsonl"], "answers that stand in their passages"),
    ],
)
def test_what_a_selector_cannot_use_is_refused(build, write, flags, words):
    write("abstract.jsonl", [{"question": f"Is pen {number} open?", "answer": "Perhaps"} for number in range(5)])
    outcome = build("--variant", "tokens", *flags)
    assert (outcome.code, words in outcome.err, Path("tokens.safetensors").exists()) == (2, True, False)


def test_a_whole_store_is_refused_as_a_selectors_shortlist(agentmem, selector):
    outcome = agentmem("ask", "Where?", *MODULE, "--shortlist", 0)
    assert (outcome.code, "--variant tokens" in outcome.err) == (2, True)
