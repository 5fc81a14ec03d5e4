"""Recognising a conversation that is stored already, and reading the dates in its words."""

import tempfile
from datetime import date
from pathlib import Path

import numpy as np
import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from agentmem_stores.collection.records import Space, in_range
from agentmem_stores.facts.incoming import IncomingChat
from agentmem_stores.facts.ledger_writer import create_store, open_writer
from agentmem_stores.facts.new_turns import store_turns
from agentmem_stores.identity import ModelIdentity
from agentmem_stores.sources.conversations import ASSISTANT, USER, Conversation, Said, conversation_of
from agentmem_stores.sources.dates import named_periods, with_dates_resolved
from agentmem_stores.sources.fields import Fields


def talk(words, **fields):
    roles = (USER, ASSISTANT) * len(words)
    return Conversation([Said(role, role, word) for role, word in zip(roles, words, strict=False)], **fields)


def stored(conversations, is_history=True):
    """Store the conversations in a new store, and return the words of each conversation that it then has."""
    with tempfile.TemporaryDirectory(dir=Path.cwd()) as folder:
        create_store(Path(folder), Space(ModelIdentity("e", "e"), "e", 2, "", ""))
        with open_writer(Path(folder)) as writer, writer.change():
            for item in conversations:
                one = item if isinstance(item, IncomingChat) else IncomingChat(item, "", is_history=is_history)
                store_turns(writer.database, one, writer.now(), lambda turn: [(turn.text, np.ones(2))])
            by_name = {}
            for turn in writer.turns.select():
                by_name.setdefault(turn.conversation, []).append(turn.text)
    return ["".join(words) for words in by_name.values()]


@given(st.text("abc", min_size=1, max_size=9), st.lists(st.integers(1, 9), max_size=5), st.sampled_from([None, "id"]))
def test_any_of_its_beginnings_in_any_order_leave_a_conversation_once(words, ends, id):
    assert stored([talk(words[:end], id=id) for end in (*ends, 9, *ends)]) == [words]


@given(st.lists(st.text("abc", min_size=1, max_size=6), min_size=1, max_size=4))
@example(["aaa", "aabaa"])
def test_adding_conversations_a_second_time_changes_nothing(chats):
    assert stored([*map(talk, chats * 2)]) == stored([*map(talk, chats)])


def test_a_window_continues_a_conversation_and_a_shared_greeting_does_not():
    assert stored([talk("aAbB"), talk("bBcC"), talk("cCdD")]) == ["aAbBcCdD"]
    assert stored([talk("hHaA"), talk("hHbB")]) == ["hHaA", "hHbB"]
    assert stored([talk("aA", id="c"), talk("bB", id="c")]) == ["aAbB"]
    assert stored([talk("a", date="2024-05-01"), talk("a", date="2024-06-01")]) == ["a", "a"]


def added(conversations):
    """The same, for conversations that a program adds as they happen."""
    return stored(conversations, is_history=False)


@given(st.text("ab", min_size=1, max_size=12), st.integers(1, 5), st.sampled_from([None, "id"]))
def test_a_sliding_window_stores_each_turn_once_though_the_user_repeats_words(words, size, id):
    turns = [turn for number, word in enumerate(words) for turn in talk([word, f"{number},"]).turns]
    windows = [turns[max(0, end - 2 * size - 2) : end] for end in range(2, len(turns) + 1, 2)]
    assert added([Conversation(window, id) for window in windows]) == ["".join(turn.text for turn in turns)]


@given(st.text("ab", min_size=3, max_size=12), st.sampled_from([None, "id"]))
def test_a_growing_history_stores_each_turn_once_though_both_sides_repeat_themselves(words, id):
    assert added([talk(words[:end], id=id) for end in (*range(1, 13), 12)]) == [words]


def test_a_turn_that_is_said_again_later_is_new_and_a_retry_is_not():
    assert added([talk("a"), talk("b"), talk("a"), talk("a")]) == ["a", "b", "a"]
    assert added([talk(words, id="c") for words in ("yK", "nK", "yK", "yK", "yL")]) == ["yKnKyKyL"]
    assert added([talk("y", date=f"2024-05-01T{hour}:00:00+00:00") for hour in (10, 18, 10)]) == ["y", "y"]
    times = ["2024-05-01T08:00:00", "2024-05-01T08:00:20", "2024-05-01T20:00:00"]
    assert stored([IncomingChat(talk("iK"), "", is_live=True, began=time) for time in times]) == ["iK", "iK"]


def test_an_exchange_with_the_same_long_reply_is_an_old_one():
    first, second = talk(["a", "long " * 20]), talk("bB")
    assert added([first, second, first]) == added([first, second])


def test_an_edited_turn_makes_a_branch_and_a_pruned_history_adds_nothing():
    assert added([talk(words) for words in ("aAbByY", "aAbBcC", "aAbBcCyZ")]) == ["aAbByYcCyZ"]
    assert added([talk("aAbBcCdD"), talk("aAcCdDeE")]) == ["aAbBcCdDeE"]


def test_many_conversations_that_open_alike_are_each_found_again():
    chats = [talk(["hi", "Hello.", f"order {number}"]) for number in range(50)]
    assert len(stored(chats * 2)) == 50


def test_a_turn_that_was_stored_with_its_day_alone_is_the_same_turn_with_its_hour():
    def at(*times):
        return Conversation([Said(USER, USER, word, f"2024-05-01T{time}:00:00+00:00") for word, time in times])

    assert stored([at(("a", "00"), ("b", "00")), at(("a", "09"), ("b", "10"), ("c", "11"))]) == ["abc"]


@pytest.mark.parametrize(
    ("written", "meant"),
    [
        (1717230000, "2024-06-01T08:20:00"),
        (1717230000123, "2024-06-01T08:20:00"),
        ("1:56 pm on 8 May, 2023", "2023-05-08T13:56:00"),
        ("May 8, 2023 at 12:05 AM", "2023-05-08T00:05:00"),
        ("Mon, 08 May 2023 13:56:07 +0200", "2023-05-08T11:56:07"),
        ("8 May 2023, 9am", "2023-05-08T09:00:00"),
        ("21.06.2024 08:20", "2024-06-21T08:20:00"),
        ("6/21/2024, 8:20:00 PM", "2024-06-21T20:20:00"),
        ("on 8 May, 2023", "2023-05-08T00:00:00"),
    ],
)
def test_a_turn_keeps_its_hour(written, meant):
    record = Fields({"messages": [{"role": "user", "content": "Hi.", "timestamp": written}]}, ())
    assert conversation_of(record).turns[0].date == f"{meant}+00:00"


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
