"""The guard's statistics and its check of ids and amounts. No model is needed."""

import random
import zlib
from dataclasses import replace
from pathlib import Path
from statistics import fmean

import numpy as np
import pytest

from agentmem_compilers.models.embedding.calibration import unit
from agentmem_compilers.models.generator import Reply
from agentmem_compilers.models.request import Request
from agentmem_compilers.progress import silent
from agentmem_compilers.skill.guard import bound
from agentmem_compilers.skill.guard.doubts import CHANGING, HARMLESS, checked_turn, doubt_of, settled
from agentmem_compilers.skill.guard.drift import DriftWatch
from agentmem_compilers.skill.guard.familiarity import are_familiar, exemplars_of, uncalled_tools
from agentmem_compilers.skill.guard.figures import guard_figures
from agentmem_compilers.skill.guard.grounding import copied_arguments, is_grounded
from agentmem_compilers.skill.training.made_cases import CaseJudge
from agentmem_stores.artifact import decode_artifact
from agentmem_stores.skill_guard import CheckedTurn, ComparedTurn, Promise, SkillGuard, decode_guard, encode_guard
from agentmem_stores.sources.messages import Message, ToolCall
from agentmem_stores.sources.tools.definitions import tools_of
from agentmem_stores.sources.tools.dialogues import Dialogue

PROMISE = Promise(0.05, ("look",))


def flawless(count, tools=(), per_conversation=1, confidence=0.99):
    return [CheckedTurn(n // per_conversation, tools, confidence, None, True) for n in range(count)]


def guard_of(checked, compared=(), promise=PROMISE):
    guard = SkillGuard(
        skill="abc",
        promise=promise,
        logged_conversations=5 * len(checked),
        logged_turns=5 * len(checked),
        exemplars={},
        unrelated=np.zeros((1, 2), np.float32),
        copied=frozenset({("pay", "to")}),
        checked=tuple(checked),
        compared=tuple(compared),
    )
    return settled(guard, promise)


def simulated(shuffler, conversations, length):
    """One conversation in ten is hard, so errors come together. They are likelier at a lower confidence."""
    turns = []
    for conversation in range(conversations):
        hardness = 5 if shuffler.random() < 0.1 else 5 / 9
        for confidence in (shuffler.uniform(0.5, 1) for _ in range(length)):
            turns.append(
                CheckedTurn(conversation, (), confidence, None, shuffler.random() > hardness * 0.36 * (1 - confidence))
            )
    return turns


@pytest.mark.parametrize(("conversations", "length"), [(400, 1), (60, 12)])
def test_the_true_error_is_over_the_bound_in_at_most_one_sample_of_twenty(conversations, length):
    shuffler = random.Random(0)
    thresholds = [bound.threshold_for(simulated(shuffler, conversations, length), 0.05, 0.05) for _ in range(120)]
    true_errors = [0.18 * (1 - threshold) for threshold in thresholds if threshold]
    assert len(true_errors) > 5 and sum(error > 0.05 for error in true_errors) <= 0.05 * len(thresholds)


@pytest.mark.parametrize(("max_error", "needed"), [(0.05, 59), (0.02, 149)])
def test_a_bound_takes_so_many_flawless_turns_and_more_if_they_share_conversations(max_error, needed):
    assert bound.threshold_for(flawless(needed), max_error, 0.05) == 0.99
    assert bound.threshold_for(flawless(needed - 1), max_error, 0.05) is None
    assert bound.threshold_for(flawless(needed, per_conversation=5), max_error, 0.05) is None
    assert bound.threshold_for(flawless(2000, per_conversation=1000), max_error, 0.05) is None


def test_calls_that_change_something_must_meet_the_bound_by_themselves():
    many = [*flawless(500), *flawless(100, ("look",))]
    few = guard_of([*many, *flawless(30, ("look", "pay"))])
    assert few.thresholds.keys() == {HARMLESS}
    assert [doubt_of(turn, few) for turn in (*flawless(1, ("look",)), *flawless(1, ("pay",)))] == [None, "unproven"]
    more = guard_figures(few)["groups"][CHANGING]["more_conversations"]
    grown = round(30 * (1 + more / few.logged_conversations))
    assert CHANGING in guard_of([*many, *flawless(2 * grown, ("pay",))]).thresholds
    sloppy = [replace(turn, is_as_logged=n % 8 > 0) for n, turn in enumerate(flawless(120, ("pay",)))]
    figures = guard_figures(guard_of([*flawless(5000), *sloppy]))["groups"][CHANGING]
    assert (figures["threshold"], figures["more_conversations"]) == (None, None)


def test_the_text_takes_only_the_doubts_on_which_it_is_no_worse():
    def compared(doubt, lead, count, is_logged):
        return [ComparedTurn(CheckedTurn(0, (), 0.9, doubt, True), lead, is_logged)] * count

    assert guard_of([], compared("strange", 0, 10, False) + compared("ungrounded", -1, 10, True)).text_takes == (
        "strange",
    )
    assert guard_of([], compared("strange", 1, 9, False)).text_takes == ()
    assert guard_of([], compared("strange", 1, 20, False) + compared("strange", -1, 1, True)).text_takes == ()


def test_a_guard_reads_back_as_it_was_written():
    guard = guard_of(flawless(80, ("look",)), [ComparedTurn(CheckedTurn(0, ("é",), 0.5, "strange", False), -1.0, True)])
    assert vars(stored(guard)) | {"unrelated": None} == vars(guard) | {"unrelated": None}


def audits_until_down(watch, error, shuffler, most):
    for count in range(most):
        if watch.is_down:
            return count
        watch.score((), shuffler.random() > error)
    return None


def test_a_skill_stands_down_when_it_drifts_stays_down_over_a_restart_and_returns_on_evidence():
    guard, shuffler = guard_of(flawless(80)), random.Random(0)
    watch = DriftWatch("desk", guard, 0.02, silent)
    assert fmean(watch.reason() == "audit" for _ in range(5000)) == pytest.approx(0.02, abs=0.012)
    assert audits_until_down(watch, 0.03, shuffler, 5000) is None
    assert audits_until_down(watch, 0.4, shuffler, 100) < 60
    watch = DriftWatch("desk", guard, 0.02, silent)
    assert watch.reason() == "stood_down" and not DriftWatch("desk", replace(guard, skill="new"), 0, silent).is_down
    for error, is_down in ((0.1, True), (0, False)):
        for _ in range(400):
            watch.score((), shuffler.random() > error)
        assert watch.is_down == DriftWatch("desk", guard, 0, silent).is_down == is_down


SAID = [
    Message("user", "Send $1,250.50 to Mira Holt for order A-7731 on the 21st."),
    Message("tool", '{"date": "2031-03-05", "time": "19:30", "note": "gate\\n44", "balance": 880.0}'),
]


@pytest.mark.parametrize(
    ("words", "arguments", "is_taken"),
    [
        ("Order a-7731 is sent, with 1250.5 dollars.", None, True),
        ("It is on March 5th at 7:30 pm, at gate 44. You have $880.", None, True),
        ("The fee is 15 euros, by the 21st.", None, True),
        ("Order A-7713 is sent.", None, False),
        ("Order B-7731 is sent.", None, False),
        ("I sent $250.", None, False),
        ("I sent $125,050.", None, False),
        ("", {"to": "mira holt", "amount": 1250.5, "urgent": True, "memo": "for the order"}, True),
        ("", {"to": "Mira Bolt", "amount": 1250.5}, False),
        ("", {"to": "Mira", "parts": [{"amount": 1250}]}, False),
        ("", {"date": "2031-05-03"}, False),
    ],
)
def test_ids_and_amounts_must_come_from_the_conversation_or_the_prompt(words, arguments, is_taken):
    reply = Message("assistant", words, (ToolCall.of("pay", arguments),) if arguments else ())
    assert is_grounded(reply, "The fee is €15.", SAID, {("pay", "to")}) == is_taken


def test_the_logs_show_which_arguments_are_copied():
    def paying(name):
        call = ToolCall.of("pay", {"to": name, "memo": "a gift"})
        return Dialogue((Message("user", f"Pay {name}"), Message("assistant", "", (call,))))

    assert copied_arguments([paying("Ada"), paying("Bo")], "") == {("pay", "to")}


class Words:
    """An encoder by which texts are as near as the words that they share."""

    use_encoder = True

    def __init__(self):
        self.unrelated = self.embed([f"unrelated {number}" for number in range(8)])

    def embed(self, texts):
        def vector(word):
            return np.random.RandomState(zlib.crc32(word.encode())).standard_normal(512)

        return unit(np.array([sum(map(vector, text.split())) for text in texts], np.float32))


def playing(number):
    turns = Message("user", f"spiel mir das Lied {number}"), Message("assistant", f"Welche Fassung von {number}?")
    return Dialogue((*turns, Message("user", "egal"), Message("assistant", "", (ToolCall.of("spiel", {}),))))


def stored(guard):
    return decode_guard(decode_artifact(encode_guard(guard), Path("guard")))


def test_a_request_for_a_tool_that_no_log_calls_is_strange_although_it_is_like_the_logs():
    keys, logs = Words(), [*map(playing, range(40))]
    tools = tools_of([{"name": verb, "description": f"{verb} ein Lied"} for verb in ("spiel", "kauf")])
    guard = replace(guard_of([]), exemplars=exemplars_of(logs, keys), unrelated=keys.unrelated)
    asked = [[Message("user", f"{verb} mir das Lied 7")] for verb in ("spiel", "spiel und kauf")]
    asked.append([*asked[1], Message("assistant", "Welche Fassung?"), Message("user", "egal")])
    lenient = {role: replace(known, floor=0.3, mean_floor=0.3) for role, known in guard.exemplars.items()}
    guard = replace(guard, exemplars=lenient)
    assert are_familiar(guard, keys, asked) == [True] * 3
    guard = stored(replace(guard, uncalled=uncalled_tools(logs, tools, keys)))
    assert are_familiar(guard, keys, asked) == [True, False, False]
    assert uncalled_tools(logs, tools[:1], keys) is None


def test_a_reply_that_declines_a_familiar_request_is_doubted_and_loses_the_contest():
    keys, logs = Words(), [*map(playing, range(5))]
    judge = CaseJudge(keys, logs, ["Leider kann ich dabei nicht helfen."])
    compared = [ComparedTurn(*flawless(1), 0, True)]
    guard = stored(settled(replace(guard_of(flawless(80), compared), replies=judge.replies), PROMISE))
    declining, asking = (Reply(text, 1, 1, False) for text in ("Leider kann ich kein Lied spielen.", "Welche Fassung?"))
    request = Request(logs[0].turns[:1])
    doubts = [doubt_of(checked_turn(guard, keys, "", request, reply), guard) for reply in (declining, asking)]
    assert doubts == ["off_topic", None] and guard.text_takes == ("off_topic",)
    assert [judge.declines(reply, logs[0].turns[1]) for reply in (declining, asking)] == [True, False]
    assert not judge.declines(declining, Message("assistant", "Leider kann ich das nicht."))
