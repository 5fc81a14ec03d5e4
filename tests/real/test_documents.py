"""Documents on real small models, through the installed command."""

import json
import random
from itertools import product
from pathlib import Path

import pytest
from transformers import AutoTokenizer

from tests import samples
from tests.agents import CASES

HANDBOOK = Path(__file__).parents[2] / "examples/handbook"
MODEL, ENCODER = "HuggingFaceTB/SmolLM2-135M-Instruct", "sentence-transformers/all-MiniLM-L6-v2"
CITIES = ["Paris", "London", "Rome", "Berlin", "Tokyo", "Boston", "Madrid", "Vienna"]
KINDS = ["amber", "silent", "rapid", "golden", "frozen", "wild", "royal", "lucky", "hollow", "brave", "gentle", "iron"]
ANIMALS = ["otter", "falcon", "badger", "salmon", "tiger", "moose", "spider", "parrot", "camel", "dolphin", "beetle"]
ANIMALS += ["horse", "lizard", "panda", "wolf", "swan", "rabbit", "shark", "goat", "owl"]


def test_the_handbook_is_searched_by_meaning_and_answered_from(installed, tmp_path):
    installed("encode-docs", HANDBOOK, "--out", tmp_path / "store", "--encoder", ENCODER)
    queries = "absence after a baby is born\ncardiac arrest\ntruck reservation\n"
    found, _ = installed("search", tmp_path / "store", "--input", "-", stdin=queries)
    assert [row["hits"][0]["source"] for row in found] == ["leave.html:2", "equipment.csv:3", "deliveries.md:1"]
    ask = ["ask", "How long does parental leave last?", "--docs", tmp_path / "store", "--model", MODEL]
    (answer,), _ = installed(*ask, "--max-new-tokens", 24)
    assert ("16 weeks" in answer["answer"], answer["sources"][0]) == (True, "leave.html")


def test_a_passage_is_found_whole_and_with_what_it_stands_under(installed, tmp_path):
    installed("encode-docs", CASES / "docs", "--out", tmp_path / "store", "--encoder", ENCODER, "--skip-bad")
    wanted = {
        "How long is the warranty of the Wren pump?": ["Wren", "7 years"],
        "price of bracket-47": ["bracket-47 ", "Price EUR"],
        "How long is the Tern 40 warranty?": ["period of", "six years"],
        "indemnification": ["indemnification"],
        "회의실 예약": ["회의실은"],
        "법인카드는": ["법인카드를"],
        "การคืนเงิน": ["การคืนเงิน"],
    }
    found, _ = installed("search", tmp_path / "store", "--input", "-", "-k", 3, stdin="\n".join(wanted))
    for row, words in zip(found, wanted.values(), strict=True):
        assert any(all(word in hit["text"] for word in words) for hit in row["hits"]), words
    assert len(AutoTokenizer.from_pretrained(MODEL).encode(found[-1]["hits"][0]["text"])) < 2048


@pytest.mark.parametrize("given_questions", [True, False])
def test_a_module_reads_a_store_that_it_never_saw(installed, tmp_path, given_questions):
    chance, names = random.Random(0), [f"{kind} {animal}" for kind, animal in product(KINDS, ANIMALS)]
    chance.shuffle(names)
    homes = [(name, chance.choice(CITIES)) for name in names]
    for part, teams in (("train", homes[:200]), ("test", homes[200:])):
        documents = [{"id": name, "text": f"The {name} team is based in {city}."} for name, city in teams]
        asked = [{"question": f"Where is the {n} team based?", "answer": city, "doc_ids": [n]} for n, city in teams]
        samples.write(tmp_path / f"{part}.jsonl", asked)
        installed("encode-docs", "-", "--out", tmp_path / part, "--encoder", ENCODER, stdin=json.dumps(documents))
    data = ["--qa", tmp_path / "train.jsonl"] if given_questions else ["--written-questions", 48]
    short = ["--steps", 40, "--warm-steps", 250, "--held-out", 24, "--answer-tokens", 12]
    (built,), _ = installed("build-memorilla", tmp_path / "train", "--out", "module", "--model", MODEL, *data, *short)
    assert not built["ignores_documents"] and built["left_to_text"] == ["prose"]
    memory = ["--docs", tmp_path / "test", "--memorilla", "module", "--mode", "soft", "--controls-only"]
    (result,), _ = installed("eval", "--input", tmp_path / "test.jsonl", *memory, "--max-new-tokens", 12)
    conditions = result["conditions"]
    assert conditions["memory"]["score"] >= 0.6
    assert max(conditions["none"]["score"], conditions["wrong"]["score"]) <= 0.3
    assert conditions["memory"]["memory_tokens"] == pytest.approx(16, abs=1)
