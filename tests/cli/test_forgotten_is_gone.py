"""What is forgotten leaves the turns, the replies and the queue, and neither a client nor a file brings it back."""

import sqlite3
import threading
from contextlib import closing
from pathlib import Path

import pytest

from agentmem import Memory
from agentmem_stores.collection import database
from agentmem_stores.facts.erasure_marks import Quotable
from tests import samples, serving
from tests.chats import eventually, talk, texts

PASSPORT, STORE = "My passport number is X1234567.", Path("facts")


def is_on_disk(word):
    return any(samples.holders(STORE, spelling.encode()) for spelling in (word, word.lower()))


@pytest.mark.parametrize(
    ("erased", "reply", "is_quoted"),
    [
        (PASSPORT, "Of course. I have put X1234567 on the form, next to your name and your address.", True),
        ("My password is swordfish.", "It's swordfish.", True),
        ("My wife is Maria.", "Here is an idea. Since your wife Maria likes flowers, order some tulips today.", True),
        ("I am pregnant.", "You are pregnant.", True),
        ("我的护照号码是一二三四", "好的。你的护照号码是一二三四。", True),
        (PASSPORT, "The number of days in a week is seven, and every month has four weeks.", False),
        ("Thanks a lot!", "Thanks! Here is the recipe that you wanted, with flour, butter and sugar.", False),
        ("I took the Bergen train.", "The Bergen train leaves at nine.", False),
    ],
)
def test_which_replies_quote_a_text(erased, reply, is_quoted):
    assert Quotable([erased], ["When does the Bergen train leave?"]).is_quoted_in(reply) == is_quoted


def test_a_fact_takes_its_turn_with_it(memory):
    memory.add(talk("I am pregnant.", "Congratulations!", "Book a train."), "ana")
    memory.forget([item.id for item in memory.list("ana", where="kind=fact")], "ana")
    assert texts(memory, "ana") == ["Book a train."] and not is_on_disk("pregnan")


def test_the_replies_that_quote_it_go_in_every_conversation_that_could_see_it(memory):
    history = talk(PASSPORT, "Noted.", "Repeat it?", "It is X1234567.", "Weather?", "It is sunny.")
    (first, *_), _ = memory.add(history, "ana").ids, memory.add(talk("Fill it in.", "I wrote X1234567."), "ana")
    memory.add(talk("A sample?", "X1234567 is one."), "bo")
    memory.forget(first, "ana")
    assert memory.add(history, "ana").new_turns == 0
    assert texts(memory, "ana") == ["Repeat it?", "Weather?", "It is sunny.", "Fill it in."]
    assert len(texts(memory, "bo")) == 2
    (shared,) = memory.add("The vault code is Z99887.").ids
    memory.add(talk("The code?", "Z99887."), "bo")
    memory.forget(shared)
    assert not is_on_disk("Z99887")


@pytest.mark.parametrize("fields", [{}, {"id": "chat"}])
@pytest.mark.parametrize("whole_scope", [False, True])
def test_an_old_history_brings_nothing_back_and_goes_on(memory, fields, whole_scope):
    words = ["Hello.", "Hi.", PASSPORT, "Noted.", "Weather?", "Sunny.", "Say it.", "It is X1234567."]
    ids = memory.add(talk(*words[:4], **fields), "ana").ids
    memory.forget(None if whole_scope else ids[2], "ana")
    for start, end in ((0, 3), (0, 4), (2, 4), (0, 6), (0, 8), (2, 8), (0, 8)):
        memory.add(talk(*words[start:end], **fields), "ana")
    assert texts(memory, "ana") == [*words[: 0 if whole_scope else 2], *words[4:7]] and not is_on_disk("X1234567")


def test_what_the_user_says_anew_is_stored(memory):
    memory.add(talk("Book it?", "Sure?", "Yes.", "Done."), "ana")
    memory.add(fact := "I like tea.", "ana")
    memory.forget(scope="ana")
    for given in (talk("Cancel it?", "Sure?", "Yes."), talk("Book it?"), fact):
        memory.add(given, "ana")
    assert texts(memory, "ana") == ["Cancel it?", "Sure?", "Yes.", "Book it?", fact]


def test_an_old_block_of_memories_brings_nothing_back(memory):
    (id,) = memory.add(PASSPORT, "ana").ids
    block = memory.context(PASSPORT, "ana")
    memory.forget(id, "ana")
    memory.add(talk(f"{block}\nHello."), "ana")
    assert texts(memory, "ana") == ["Hello."]


def test_a_file_that_still_has_it_brings_nothing_back(route, agentmem, memory):
    records = [talk("I keep a quokka.", scope="ana"), {"text": PASSPORT, "scope": "ana"}]
    route(records, "--keep-all")
    agentmem("forget", "facts", "--scope", "ana")
    assert route(records, "--check").code == 0
    done = route(records, "--keep-all", "--force")
    assert done.json["forgotten"] == 2 and "were forgotten" in done.err and texts(memory, "ana") == []


@pytest.mark.parametrize("whole_scope", [False, True])
def test_the_queue_is_erased_too(front, server, stalled, agentmem, memory, whole_scope):
    (id,) = memory.add(talk(PASSPORT), "ana").ids
    server.script = lambda _: "It is X1234567."
    with front() as client:
        serving.reply(client, talk(PASSPORT, "Noted.", "Repeat it?")["messages"], user="ana")
        serving.reply(client, "And again?", user="ana")
        assert agentmem("forget", "facts", *[id] * (not whole_scope), "--scope", "ana").code == 0
        assert not is_on_disk("X1234567")
    stalled.undo()
    with Memory(STORE) as opened:
        assert texts(opened, "ana") == ([] if whole_scope else ["Repeat it?", "And again?"])


def test_a_request_that_began_before_the_erasure_is_not_stored_after_it(front, server, memory):
    memory.add(talk("Hello."), "ana")
    server.script = lambda _: str(len(memory.forget(scope="ana").ids))
    with front() as client:
        assert serving.reply(client, PASSPORT, user="ana") == "1"
        server.script = lambda _: "Sunny."
        serving.reply(client, talk(PASSPORT, "1", "Weather?")["messages"], user="ana")
    assert texts(memory, "ana") == ["Weather?", "Sunny."]


def test_others_search_while_an_erasure_holds_the_database(memory, monkeypatch):
    for scope in ("ana", "bo"):
        memory.add(talk(f"I am {scope}."), scope)
    remove, found = database.Database.remove_stand_in, []

    def search():
        with Memory(STORE) as new:
            found.extend(len(opened.search("I am", scope)) for opened in (memory, new) for scope in ("ana", "bo"))

    def search_first(self):
        if (STORE / database.STAND_IN).exists():
            with closing(sqlite3.connect(STORE / database.DATABASE, isolation_level=None)) as rewriting:
                rewriting.execute("BEGIN EXCLUSIVE")
                threading.Thread(target=search, daemon=True).start()
                assert eventually(lambda: len(found) == 4)
        remove(self)

    monkeypatch.setattr(database.Database, "remove_stand_in", search_first)
    memory.forget(scope="ana")
    assert found == [0, 1, 0, 1]
    memory.add(talk("I am back."), "ana")
    assert texts(memory, "ana", "turn") == ["I am back."] and not (STORE / database.STAND_IN).exists()
