"""`eval`: its options and its result."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Annotated, Any

from agentmem_compilers.agent.options import AgentOptions
from agentmem_compilers.jobs.build import Table
from agentmem_compilers.jobs.flags import Flag, ModelName, PathLike
from agentmem_compilers.romem.options import PoolOptions


@dataclass(frozen=True, kw_only=True)
class Evaluate(AgentOptions, PoolOptions):
    input: Annotated[PathLike, Flag("Question records with `answers`, `pattern`, `forbid` or calls.")] = field(
        kw_only=False
    )
    min_gain: Annotated[float | None, Flag("Fail unless memory beats none and wrong by this.", within=(-1, 1))] = None
    max_loss: Annotated[float | None, Flag("Fail if memory trails text or --baseline by more.", within=(-1, 1))] = None
    baseline: Annotated[PathLike | None, Flag("An earlier evaluation, as JSON.")] = None
    report: Annotated[PathLike | None, Flag("Write a report: .html, .json, or else Markdown.")] = None
    controls_only: Annotated[bool, Flag("Leave out other modes and baselines.")] = False
    no_steps_control: Annotated[bool, Flag("Also score a latent team with no latent steps.")] = False
    romem: Annotated[PathLike | None, Flag("Operators to score, on tasks and with --pool.")] = None
    judge: Annotated[ModelName | None, Flag("With --romem, a model that judges; at --base-url if given.")] = None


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
