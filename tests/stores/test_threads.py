"""Recognising a conversation that is stored already, and reading the dates in its words."""

import tempfile
from datetime import date
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from agentmem_stores.collection.ranges import in_range
from agentmem_stores.collection.records import Space
from agentmem_stores.facts.threads import place_conversation, store_turns
from agentmem_stores.facts.writing import create_store, open_generator
from agentmem_stores.identity import ModelIdentity
from agentmem_stores.sources.conversations import ASSISTANT, USER, Conversation, Said
from agentmem_stores.sources.dates import named_periods, with_dates_resolved


def talk(words, **fields):
    roles = (USER, ASSISTANT) * len(words)
    return Conversation([Said(role, role, word) for role, word in zip(roles, words, strict=False)], **fields)


def stored(conversations):
    """Store the conversations in a new store, and return the words of each conversation that it then has."""
    with tempfile.TemporaryDirectory() as folder:
        create_store(Path(folder), Space(ModelIdentity("e", "e"), "e", 2, "", ""))
        with open_generator(Path(folder)) as writer, writer.change():
            for conversation in conversations:
                placement = place_conversation(writer.database, conversation)
                store_turns(
                    writer.database, conversation, placement, "", writer.now(), lambda turn: [(turn.text, np.ones(2))]
                )
            by_name = {}
            for turn in writer.turns.select():
                by_name.setdefault(turn.conversation, []).append(turn.text)
    return ["".join(words) for words in by_name.values()]


@given(st.text("abc", min_size=1, max_size=9), st.lists(st.integers(1, 9), max_size=5), st.sampled_from([None, "id"]))
def test_any_of_its_beginnings_in_any_order_leave_a_conversation_once(words, ends, id):
    assert stored([talk(words[:end], id=id) for end in (*ends, 9, *ends)]) == [words]


@given(st.lists(st.text("abc", min_size=1, max_size=6), min_size=1, max_size=4))
def test_adding_conversations_a_second_time_changes_nothing(chats):
    assert stored([*map(talk, chats * 2)]) == stored([*map(talk, chats)])


def test_a_window_continues_a_conversation_and_a_shared_greeting_does_not():
    assert stored([talk("aAbB"), talk("bBcC"), talk("cCdD")]) == ["aAbBcCdD"]
    assert stored([talk("hHaA"), talk("hHbB")]) == ["hHaA", "hHbB"]
    assert stored([talk("aA", id="c"), talk("bB", id="c")]) == ["aAbB"]
    assert stored([talk("a", date="2024-05-01"), talk("a", date="2024-06-01")]) == ["a", "a"]


@pytest.mark.parametrize(
    ("said", "meant"),
    [
        ("I moved yesterday.", "I moved on 2 January 2024."),
        ("Due by next Friday, as of last month.", "Due by 5 January 2024, as of December 2023."),
        ("Last Wednesday, or two weeks ago?", "on 27 December 2023, or in the week of 18 December 2023?"),
        ("I start next year.", "I start in 2025."),
        ("In the last week I read today's paper.", "In the last week I read today's paper."),
    ],
)
def test_relative_dates(said, meant):
    assert with_dates_resolved(said, date(2024, 1, 3)) == meant


def test_named_periods_and_ranges():
    text = "May I ask what we did in May, on 8th Sept 2023, in 2021 and on 2024-02-29?"
    assert [*named_periods(text)] == ["????-05", "2023-09-08", "2021", "2024-02-29"]
    assert in_range("9", "<", "10") and in_range("31 May 2024", "<=", "2024-05") and in_range("2024-05-02", ">", "2023")
    assert not in_range("cheap", "<", "10") and not in_range("2024-05-31T10:00:00+00:00", ">", "2024-05")
