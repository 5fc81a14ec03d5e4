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
    """`reasons` says why each was dropped: `budget`, `conflict`, `harmful`, `repo`, `said` or `contradicted`."""

    text: str = ""
    tokens: int = 0
    guidelines: Sequence[Guideline] = ()
    reasons: Mapping[str, str] = field(default_factory=dict)

    def record(self) -> dict[str, Any]:
        """As `deliver --json` prints it."""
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
    """Relevance, raised slowly by evidence and votes."""
    return cosine * (1 + math.log1p(max(guideline.weight, 0)) / 2)


def fit(
    core: Sequence[Guideline], picks: Sequence[Guideline], budget: int | None, count: Callable[[str], int]
) -> tuple[list[Guideline], list[Guideline]]:
    """What fits and what does not. Pins go first; the core may take only half before the picks have had their turn."""
    wanted = list({own.id: own for own in (*core, *picks)}.values())
    if budget is None:
        return wanted, []
    costs = {own.id: count(f"\n- {own.line}") for own in wanted}
    kept, spent = dict[str, Guideline](), count(HEADER)
    for group, share in (
        ([own for own in core if own.pinned], 1),
        (core, _CORE_SHARE if picks else 1),
        (picks, 1),
        (core, 1),
    ):
        for own in group:
            if own.id not in kept and spent + costs[own.id] <= share * budget:
                kept[own.id], spent = own, spent + costs[own.id]
    while (
        count(as_text([own.line for own in wanted if own.id in kept])) > budget
    ):  # lines may tokenize otherwise joined
        kept.popitem()
    return [own for own in wanted if own.id in kept], [own for own in wanted if own.id not in kept]
