"""Finding the step at which a failed attempt diverges from a solved one.

Sampled replies differ in wording from their first line on, so steps are compared by the numbers that they arrive at.
Replies without such a number are compared by their words.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from agentmem_compilers.metrics import words

_STEP_END = re.compile(r"\n+|(?<=[^\W\d][.!?])\s+")
_NUMBERING = re.compile(r"(?i)^\W*(?:step )?\d+\**[.:)](?!\d)")
_SAME_STEP_OVERLAP = 0.6


@dataclass(frozen=True)
class DivergingSteps:
    """For each reply, the first step that the other reply lacks, preceded by the step before it."""

    failed: str
    solved: str


def diverging_steps(task: str, failed: str, solved: str) -> DivergingSteps:
    failed_steps, solved_steps = _steps(failed), _steps(solved)
    return DivergingSteps(
        _first_new_step(task, failed_steps, solved_steps), _first_new_step(task, solved_steps, failed_steps)
    )


def _steps(reply: str) -> list[str]:
    steps = (_NUMBERING.sub("", step).strip() for step in _STEP_END.split(reply))
    return [step for step in steps if words(step)]


def _first_new_step(task: str, steps: Sequence[str], others: Sequence[str]) -> str:
    """If the other reply has every one of these steps, the two count as diverging at the last step."""
    known, other_words = _numbers(" ".join([task, *others])), [set(words(other)) for other in others]
    by_number = (index for index, step in enumerate(steps) if _numbers(step) - known)
    by_words = (index for index, step in enumerate(steps) if not _has_similar(set(words(step)), other_words))
    index = next(by_number, None)
    index = next(by_words, len(steps) - 1) if index is None else index
    return "\n".join(steps[max(0, index - 1) : index + 1])


def _numbers(text: str) -> set[str]:
    return {word for word in words(text) if word[-1].isdigit()}


def _has_similar(step: set[str], others: Sequence[set[str]]) -> bool:
    return any(len(step & other) >= _SAME_STEP_OVERLAP * len(step | other) for other in others)
