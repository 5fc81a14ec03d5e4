"""What `agentmem.evaluate` returns."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

Table = tuple[Sequence[str], Sequence[Sequence[str]]]


class ConditionScores(dict[str, Any]):
    """One condition's figures under their JSON keys. Those that every condition has are attributes too."""

    @property
    def score(self) -> float:
        """The share of questions passed, or for RoMem the mean F1."""
        return float(self["score"])

    @property
    def tokens(self) -> float:
        """Of the prompt, for one question."""
        return float(self["tokens"])


@dataclass(frozen=True)
class Scores:
    """`record` is what `eval --json` prints, and `tables` what `eval` prints otherwise."""

    record: Mapping[str, Any]
    tables: Sequence[Table] = field(repr=False)
    reports: Mapping[str, Callable[[], str]] = field(repr=False)
    """For `json`, `markdown` and `html`, a function that gives the report's text."""

    @property
    def questions(self) -> int:
        return int(self.record["questions"])

    @property
    def conditions(self) -> dict[str, ConditionScores]:
        return {name: ConditionScores(figures) for name, figures in self.record["conditions"].items()}

    @property
    def unavailable(self) -> list[str]:
        return list(self.record["unavailable"])

    @property
    def failed_gates(self) -> list[str]:
        return list(self.record["failed_gates"])

    @property
    def skipped(self) -> list[str]:
        return list(self.record["skipped"])
