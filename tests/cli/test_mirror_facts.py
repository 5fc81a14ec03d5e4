"""`route` mirrors its sources: a fact that has left them is ended, and stays in the history."""

from pathlib import Path

import pytest

from agentmem import Memory
from tests.chats import talk

TEA, ICE, SUN, FOG = "Tea is hot.", "Ice is cold.", "The sun is bright.", "Fog is grey."


@pytest.fixture
def build(agentmem, write, models):
    """Makes the folder `in` hold just these files of records, and routes it."""

    def call(files, *flags):
        for path in Path("in").glob("*"):
            path.unlink()
        for name, records in files.items():
            write(f"in/{name}.jsonl", [{"text": record} if isinstance(record, str) else record for record in records])
        common = ["--out", "facts", "--keep-all", "--encoder", models / "encoder", "--json"]
        return agentmem("route", "in", *common, *flags)

    return call


def test_a_row_or_a_file_that_has_left_is_ended_and_may_come_back(build, searchable, ledger, agentmem):
    whole, less = {"a": [TEA, ICE, SUN], "b": [FOG]}, {"a": [TEA, ICE]}
    build(whole)
    assert build(less, "--check").code == 3 and len(searchable()) == 4
    assert build(less).json["ended"] == 2 and searchable() == [ICE, TEA]
    assert [story["place"] for story in ledger().values()] == ["stored", "stored", "ended", "ended"]
    assert build(less, "--check").code == 0 and build(whole, "--check").code == 3
    assert build(whole).code == 0 and len(searchable()) == 4
    assert build(whole, "--check").code == agentmem("verify", "facts").code == 0


def test_over_half_gone_is_refused_and_changes_nothing(build, searchable, contents):
    build({"a": [TEA, ICE, SUN]})
    before, less = contents(Path("facts")), {"a": [TEA, FOG]}
    assert build(less).failed(2, "2 of the 3", "--drop-missing", "--keep-missing")
    assert build(less, "--check").code == 3 and contents(Path("facts")) == before
    assert build(less, "--keep-missing").json["ended"] == 0 and len(searchable()) == 4
    assert build(less, "--drop-missing").json["ended"] == 2 and searchable() == [FOG, TEA]


def test_a_fact_stays_while_any_source_has_it(build, searchable, route):
    build({"a": [TEA, ICE, SUN, FOG]})
    route([ICE], "--keep-all")
    with Memory("facts") as memory:
        memory.add(SUN)
    assert build({"renamed": [TEA]}).json["ended"] == 1 and searchable() == [ICE, TEA, SUN]


def test_an_edit_under_an_id_supersedes_and_can_be_undone(build, searchable, agentmem):
    def priced(euros):
        return {"a": [{"id": "price", "text": f"The plan costs {euros} euros."}]}

    for euros in (10, 15, 10):
        assert build(priced(euros)).code == 0 and searchable() == [f"The plan costs {euros} euros."]
    versions = agentmem("history", "facts", "price", "--json").json["history"]
    assert [version["place"] for version in versions] == ["superseded", "superseded", "stored"]


def test_a_fact_that_has_left_no_longer_ends_one_that_is_there(build, searchable):
    old, new = ({"text": f"Ana lives in {city}.", "question": "Where does Ana live?"} for city in ("Rome", "Oslo"))
    build({"a": [old, TEA, ICE, new]})
    build({"a": [old, TEA, ICE]})
    assert searchable() == [old["text"], ICE, TEA]


def test_conversations_other_scopes_and_unread_rows_are_never_dropped(build, searchable):
    build({"a": [TEA, ICE], "log": [talk("Hello.")]}, "--scope", "ana")
    assert build({"a": [SUN]}, "--scope", "bo").json["ended"] == 0
    assert build({"a": [TEA, {"text": ""}]}, "--scope", "ana", "--skip-bad").json["ended"] == 0
    assert searchable("--scope", "ana") == [ICE, TEA, "user: Hello."]
    assert build({"a": [TEA]}, "--scope", "ana").json["ended"] == 1


def test_a_file_of_lone_turns_keeps_one_that_is_said_again(build):
    log = {"log": [talk(text) for text in ("I use Vim.", "I use Emacs.", "I use Vim.")]}
    assert [build(log).json["new_turns"] for _ in range(2)] == [3, 0]
