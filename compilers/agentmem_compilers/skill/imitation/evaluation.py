"""Evaluating generated replies to held-out turns, from a student or from the model with the agent's text."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from statistics import fmean
from typing import Any

from agentmem_compilers.metrics import call_scores, is_exact_call
from agentmem_compilers.models.decoding.generate import LocalGenerator
from agentmem_compilers.models.generator import Decoding, Reply
from agentmem_compilers.models.llm.decoder import Decoder
from agentmem_compilers.models.request import DEFAULT_SYSTEM, Request, with_text
from agentmem_compilers.progress import Progress, Step
from agentmem_compilers.skill.imitation.targets import Target
from agentmem_compilers.skill.prompts import other_systems
from agentmem_compilers.skill.values import ExactValue
from agentmem_stores.sources.messages import Message

_SPARE_TOKENS = 16


@dataclass(frozen=True)
class TurnResults:
    targets: Sequence[Target]
    replies: Sequence[Reply]

    @property
    def passed(self) -> list[bool]:
        """A turn passes if it makes exactly the demonstrated calls, which may be none."""
        pairs = zip(self.replies, self.targets, strict=True)
        return [
            is_exact_call(reply.tool_calls, target.reply.tool_calls) and not _is_unfinished_call(reply)
            for reply, target in pairs
        ]

    def figures(self) -> dict[str, Any]:
        pairs = zip(self.replies, self.targets, strict=True)
        calls = call_scores([(reply.tool_calls, target.reply.tool_calls) for reply, target in pairs])
        return calls | {"score": fmean(self.passed) if calls["call_turns"] else None}

    def value_report(self, value: ExactValue) -> dict[str, Any]:
        """A value survives if the student writes it in most of the turns whose demonstration contains it."""
        pairs = zip(self.replies, self.targets, strict=True)
        matches = [
            contains_value(Message("", reply.text, reply.tool_calls), value)
            for reply, target in pairs
            if contains_value(target.reply, value)
        ]
        outcome = {"survived": 2 * sum(matches) > len(matches), "passed": sum(matches), "trials": len(matches)}
        return {"value": value.text, "test": "held-out", **outcome}


def contains_value(reply: Message, value: ExactValue) -> bool:
    return any(map(value.is_in, (reply.content, *map(str, reply.tool_calls))))


def evaluate_turns(
    decoder: Decoder,
    targets: Sequence[Target],
    requests: Sequence[Request],
    batch_size: int,
    label: str,
    progress: Progress,
) -> TurnResults:
    generator, replies = LocalGenerator(decoder), list[Reply]()
    progress(Step(label, 0, len(targets)))
    for start in range(0, len(targets), batch_size):
        longest = max(len(target.tokens) for target in targets[start : start + batch_size])
        replies += generator.write(requests[start : start + batch_size], Decoding(longest + _SPARE_TOKENS))
        progress(Step(label, len(replies), len(targets)))
    return TurnResults(targets, replies)


def as_text(target: Target, prompt: str) -> Request:
    """Return the request as the uncompiled agent gets it, with its whole prompt and every tool.

    The system messages that were added for variety are left out, so that the long text runs only once.
    """
    toolset = target.request.toolset and replace(target.request.toolset, compiled=())
    system = prompt if target.role in (DEFAULT_SYSTEM, *other_systems()) else with_text(prompt, target.role)
    return replace(target.request, system=system, toolset=toolset)


def _is_unfinished_call(reply: Reply) -> bool:
    return reply.truncated and not reply.text and not reply.tool_calls
