"""Choosing the guidelines for a task, and fitting them to a hard budget."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from agentmem_compilers.guidelines.intake.guards import HEADER
from agentmem_stores.guidelines.records import Guideline

_CORE_SHARE = 0.5


@dataclass(frozen=True)
class Delivered:
    """The guidelines for one task, and their text.

    `reasons` says why each other one was dropped: `budget`, `conflict`, `harmful`, `repo`, `said` or `contradicted`.
    """

    text: str = ""
    tokens: int = 0
    guidelines: Sequence[Guideline] = ()
    reasons: Mapping[str, str] = field(default_factory=dict)

    def record(self) -> dict[str, Any]:
        """Return the fields that `deliver --json` prints."""
        ids = [guideline.id for guideline in self.guidelines]
        return {
            "text": self.text,
            "tokens": self.tokens,
            "guidelines": ids,
            "dropped": [*self.reasons],
            "reasons": self.reasons,
        }


def as_text(lines: Sequence[str]) -> str:
    return "\n- ".join([HEADER, *lines]) if lines else ""


def priority(guideline: Guideline, cosine: float) -> float:
    """Return the cosine, raised logarithmically by the guideline's evidence and votes."""
    return cosine * (1 + math.log1p(max(guideline.weight, 0)) / 2)


def fit(
    core: Sequence[Guideline], picks: Sequence[Guideline], budget: int | None, count: Callable[[str], int]
) -> tuple[list[Guideline], list[Guideline]]:
    """Return the guidelines that fit the budget, and those that do not.

    Pinned ones go first. The core may take only half of the budget until the picks have been placed.
    """
    wanted = list({guideline.id: guideline for guideline in (*core, *picks)}.values())
    if budget is None:
        return wanted, []
    costs = {guideline.id: count(f"\n- {guideline.line}") for guideline in wanted}
    kept, spent = dict[str, Guideline](), count(HEADER)
    for group, share in (
        ([guideline for guideline in core if guideline.pinned], 1),
        (core, _CORE_SHARE if picks else 1),
        (picks, 1),
        (core, 1),
    ):
        for guideline in group:
            if guideline.id not in kept and spent + costs[guideline.id] <= share * budget:
                kept[guideline.id], spent = guideline, spent + costs[guideline.id]
    # The joined text may have more tokens than the sum of its lines.
    while count(as_text([guideline.line for guideline in wanted if guideline.id in kept])) > budget:
        kept.popitem()
    dropped = [guideline for guideline in wanted if guideline.id not in kept]
    return [guideline for guideline in wanted if guideline.id in kept], dropped
