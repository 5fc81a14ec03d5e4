"""The cases that are made from logs, and the evidence on which a statement leaves a prompt."""

from dataclasses import replace

import pytest
import torch

from agentmem_compilers.metrics import difference_interval
from agentmem_compilers.models.decoding.local import LocalGenerator
from agentmem_compilers.models.generator import Decoding
from agentmem_compilers.models.request import Contribution, Request, combine
from agentmem_compilers.progress import silent
from agentmem_compilers.skill.text import statements
from agentmem_compilers.skill.training.evidence import Effect, StatementTests
from agentmem_compilers.skill.training.made_cases import changed_cases, off_topic_cases
from agentmem_compilers.skill.training.students import LoraStudent
from agentmem_stores.sources.messages import Message, ToolCall
from agentmem_stores.sources.tools.definitions import tools_of
from agentmem_stores.sources.tools.dialogues import Dialogue
from tests import tiny

TOOLS = tools_of([{"name": "storno", "parameters": {"properties": {"nr": {"type": "string"}}, "required": ["nr"]}}])


def cancelling(number, is_confirmed):
    """In German, since no case may depend on English words."""
    asking = [Message("user", f"Bitte storniere B-{number} sofort")]
    if is_confirmed:
        asking += [Message("assistant", f"Soll ich B-{number} stornieren?"), Message("user", "Ja.")]
    call = Message("assistant", "", (ToolCall.of("storno", {"nr": f"B-{number}"}, "c"),))
    return Dialogue((*asking, call, Message("tool", "{}", tool_call_id="c"), Message("assistant", "Storniert.")))


def by_kind(dialogues, **options):
    kinds = {}
    for case in changed_cases(dialogues, TOOLS, 6, 0, **options) + off_topic_cases(6, 0, **options):
        kinds.setdefault(case.kind, []).append(case)
    return kinds


def test_each_kind_changes_the_last_turn_of_a_logged_conversation():
    kinds = by_kind([cancelling(number, number % 2) for number in range(20)], for_checking=False)
    assert {kind: len(cases) for kind, cases in kinds.items()} == dict.fromkeys(
        ["failed_tool", "unknown_id", "missing_id", "refused", "off_topic"], 6
    )
    for case in (*kinds["failed_tool"], *kinds["unknown_id"]):
        assert (case.turns[-1].role, case.logged.content) == ("tool", "Storniert.") and case.turns[-1].content != "{}"
    assert {case.turns for case in kinds["missing_id"]} == {(Message("user", "Bitte storniere sofort"),)}
    for case in kinds["refused"]:
        assert (
            case.turns[-2].content.startswith("Soll ich") and case.turns[-1].content != "Ja." and case.logged.tool_calls
        )


@pytest.mark.parametrize("kind", ["failed_tool", "unknown_id", "refused", "off_topic"])
def test_no_text_that_is_checked_on_was_trained_on(kind):
    dialogues = [cancelling(number, True) for number in range(20)]
    taught, checked = (
        {c.turns[-1].content for c in by_kind(dialogues, for_checking=flag)[kind]} for flag in (False, True)
    )
    assert taught and checked and not taught & checked


def test_a_line_that_only_introduces_others_is_no_statement_of_its_own():
    body = "Be brief.\n\nNever:\n\n- swear\n- guess\n\n## Empty"
    assert [each.text for each in statements.testable_statements(body)] == [
        "Be brief.",
        "- swear",
        "- guess",
        "## Empty",
    ]


def test_a_format_that_is_learned_does_not_hide_a_value_that_is_not():
    # In each of three replies, the first token is a format that other statements also show, and the second a value.
    with_text, without, shown = (torch.tensor(row * 3) for row in ([0.0, 0.0], [0.0, -3.0], [20.0, 0.0]))
    effect = Effect.of(with_text, without, [2, 2, 2], shown)
    assert effect.verdict(with_text)[0] and not effect.verdict(without)[0]
    assert "only 0 of 3" in Effect.of(with_text, with_text - 1, [2, 2, 2]).verdict(with_text)[1]


def test_only_a_skill_that_gives_the_texts_replies_lets_its_statements_leave():
    decoder, body = tiny.decoder(spread=0.6), "Speak of zebras.\nA berth costs 50 dollars.\nNobody asks of this."

    def framing(message, text):
        return combine(Request((Message("user", message),)), [Contribution(text)])

    messages = [f"Tell me of animal {number}" for number in range(6)]
    written = LocalGenerator(decoder).write([framing(message, body) for message in messages], Decoding(12))
    pairs = [(message, Message("assistant", reply.text)) for message, reply in zip(messages, written, strict=True)]
    *tested, untested = statements.testable_statements(body)
    tests = StatementTests(decoder, body, dict.fromkeys(tested, pairs), framing, "", silent)

    class Knowing(LoraStudent):
        def states(self, threads):
            prompts = (decoder.prompt(framing(turn.request.question, body)) for (turn,) in threads)
            return super().states([[replace(turn, prompt=p)] for (turn,), p in zip(threads, prompts, strict=True)])

    assert (kept := tests.doubts()) == {untested: "no request tested it"}
    assert [may_leave for may_leave, _ in tests.verdicts(Knowing(decoder), kept).values()] == [True, True]
    assert [may_leave for may_leave, _ in tests.verdicts(LoraStudent(decoder), kept).values()] == [False, False]


def test_an_interval_is_wide_for_few_ties_and_for_turns_of_one_conversation():
    assert difference_interval([0] * 5, range(5))[0] < -0.5 < -0.05 < difference_interval([0] * 100, range(100))[0]
    losses = [-1] * 10 + [0] * 30
    assert difference_interval(losses, range(40))[1] < 0 < difference_interval(losses, [n // 10 for n in range(40)])[1]
