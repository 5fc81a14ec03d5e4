"""Supersession only when certain, returns to an earlier value, and facts that end."""

import json
import re
import shutil

import pytest

from agentmem import Memory
from tests.agents import CASES
from tests.stores.test_formats import STORED

LISBON, PORTO = "I live in Lisbon.", "I just moved to Porto."


def case(name):
    return [json.loads(line) for line in (CASES / f"facts/{name}.jsonl").read_text().splitlines()]


@pytest.fixture
def routed(agentmem, write, models):
    """Routes lines as a file of this name, or from stdin, and returns how many facts were added."""

    def call(name, *lines):
        source, text = name if name == "-" else write(name, "\n".join(lines)), "\n".join(lines)
        flags = ["--out", "facts", "--keep-all", "--keep-missing", "--encoder", models / "encoder", "--json"]
        return agentmem("route", source, *flags, stdin=text).json["added"]

    return call


@pytest.fixture
def context():
    """The memories that a prompt gets for a question, in their order and without their dates."""

    def call(question, scope=None):
        with Memory("facts") as memory:
            return [re.sub(r"^\[.*?\] ", "", line) for line in memory.context(question, scope).splitlines()[1:-1]]

    return call


@pytest.mark.parametrize(
    "pair",
    [
        ("My wife is Maria.", "My wife is Italian."),
        ("Ana lives in New York.", "Ana lives in Brooklyn."),
        ("Ana lives in Paris.", "Ana has moved to Berlin."),
        ("Ana works at Acme.", "Ana no longer works at Acme."),
        ("Guess what? I passed.", "Guess what? I got a dog."),
    ],
)
def test_sentences_that_look_like_an_update_are_shown_together_and_dated(route, context, pair):
    assert [route([text], "--keep-all").json["superseded"] for text in pair] == [0, 0]
    assert context(pair[0]) == ["Oldest first:", *pair]


def test_a_relation_is_the_same_only_if_it_is_spelled_the_same(route):
    records = [
        {"text": f"Ana: {n}.", "subject": "Ana", "relation": name} for n, name in enumerate(["job", "job_title"])
    ]
    assert route(records, "--keep-all").json["superseded"] == 0
    assert route([{"text": "Ana: 2.", "subject": "ANA", "relation": "Job title"}], "--keep-all").json["superseded"] == 1


@pytest.mark.parametrize("name", ["wrong-supersession", "many-valued"])
def test_facts_that_may_both_hold_both_stay(route, name):
    result = route(case(name), "--keep-all").json
    assert (result["superseded"], result["stored"]) == (0, len(case(name)))


def test_no_fact_that_still_holds_is_ended(route):
    pairs = [pair for pair in case("updates") if pair["expect"] != "supersede"]
    records = [{"text": pair[side], "scope": str(n)} for n, pair in enumerate(pairs) for side in ("old", "new")]
    assert len(pairs) == 20 and route(records, "--keep-all").json["replaced"] == []


def test_a_write_says_what_it_replaced_and_both_can_be_kept(route, searchable):
    old, new = ({"text": f"Ana drives a {car}.", "subject": "Ana", "relation": "car"} for car in ("Fiat", "Volvo"))
    route([old], "--keep-all")
    done = route([new], "--keep-all")
    assert "'Ana drives a Volvo.' replaced 'Ana drives a Fiat.'" in done.err and "--keep-both" in done.err
    assert searchable() == [new["text"]]
    assert route([new], "--keep-all", "--keep-both").json["added"] == 0
    assert searchable() == [old["text"], new["text"]]


@pytest.mark.parametrize("names", [("a.txt", "b.txt", "c.txt"), ("a.txt",) * 3, ("-",) * 3])
def test_a_return_to_an_earlier_value_is_shown_last(routed, context, agentmem, names):
    assert [routed(name, text) for name, text in zip(names, (LISBON, PORTO, LISBON), strict=True)] == [1, 1, 1]
    assert routed(names[2], LISBON) == 0 and context(LISBON)[-2:] == [PORTO, LISBON]
    assert [row["text"] for row in agentmem("history", "facts", "Porto", "--json").json["history"]] == [
        LISBON,
        PORTO,
        LISBON,
    ]


def test_a_file_that_is_routed_again_or_copied_or_extended_brings_nothing_back(routed, context):
    routed("a.txt", LISBON, "Tea is hot.")
    routed("b.txt", PORTO)
    assert routed("a.txt", LISBON, "Tea is hot.") == routed("copy.txt", LISBON, "Tea is hot.") == 0
    assert routed("a.txt", LISBON, "Tea is hot.", "Ice is cold.") == 1 and routed("-", LISBON, PORTO) == 0
    assert context(LISBON)[-1] == PORTO
    assert routed("a.txt", LISBON, "Tea is hot.", "Ice is cold.", LISBON) == 1 and context(LISBON)[-1] == LISBON


def test_a_fact_holds_through_its_last_day_and_its_end_can_be_moved(route, agentmem, models, ledger, searchable):
    (record,) = case("end-date")
    route([record], "--keep-all")
    asking = ["ask", record["text"], "--facts", "facts", "--model", models / "model", "--max-new-tokens", 1, "--json"]
    days = (["--as-of", "2024-06-01"], ["--as-of", "2024-06-02"], [])
    assert [len(agentmem(*asking, *day).json["facts"]) for day in days] == [1, 0, 0]
    assert [story["place"] for story in ledger().values()] == ["ended"] and searchable() == []
    assert route([record | {"valid_until": "2999-01-01"}], "--keep-all").json["added"] == 0
    assert searchable() == [record["text"]]


def test_a_first_format_store_is_read_as_it_is_and_upgraded_whole(agentmem, contents, ledger, tmp_path):
    shutil.copytree(STORED / "facts-1/facts", "facts")
    before, stories = contents(tmp_path / "facts"), ledger()
    with Memory("facts", encoder=STORED / "documents-1/encoder") as reader:
        assert reader.search("Ana") and contents(tmp_path / "facts") == before
        with Memory("facts", encoder=STORED / "documents-1/encoder") as writer:
            (id,) = writer.add([{"role": "user", "content": "I keep a quokka."}]).ids
        assert reader.search("quokka")[0].id == id
    assert ledger() == stories and agentmem("inspect", "facts", "--json").json["format"] == 3
