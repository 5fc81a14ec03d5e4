"""The settings of extraction and of delivery."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field, fields, replace
from pathlib import Path
from typing import Annotated

from agentmem_compilers.jobs.flags import Flag, Options
from agentmem_compilers.models.settings import ModelSettings, require_range
from agentmem_stores.errors import InputError

MERGES = ("words", "encoder", "model")
SELECTIONS = ("cosine", "llm", "priority", "all")


@dataclass(frozen=True, kw_only=True)
class CallSettings:
    """If `context_tokens` is None, a local model uses its own context up to 8,192 tokens, and a server uses 4,096."""

    context_tokens: int | None = None
    reply_tokens: int = 512
    max_calls: int | None = None
    retries: int = 2
    concurrency: int = 8
    offline: bool = False
    seed: int = 0

    def __post_init__(self) -> None:
        require_range("--reply-tokens", self.reply_tokens, 16, 100_000)
        require_range("--context-tokens", self.context_tokens, self.reply_tokens + 768, 10_000_000)
        require_range("--max-calls", self.max_calls, 0, 10**9)
        require_range("--retries", self.retries, 0, 10)
        require_range("--concurrency", self.concurrency, 1, 256)
        require_range("--seed", self.seed, 0, 2**32 - 1)


@dataclass(frozen=True, kw_only=True)
class ExtractSettings:
    """`logs` are files, folders, `-`, or other stores. `merge` defaults to `encoder`, or to `words` with `no_model`."""

    logs: Sequence[Path]
    out: Path
    no_model: bool = False
    mine: bool = False
    outcomes: Path | None = None
    held_out: Path | None = None
    review: Path | None = None
    redact: Sequence[str] = ()
    merge: str | None = None
    per_episode: int = 3
    hold: bool = False
    prune: bool = False
    force: bool = False
    min_guidelines: int | None = None
    min_yield: float | None = None
    encoding: str = "utf-8"
    skip_bad: bool = False
    calls: CallSettings = field(default_factory=CallSettings)
    models: ModelSettings = field(default_factory=ModelSettings)
    whole_episodes: bool = False

    def __post_init__(self) -> None:
        if self.merge not in (None, *MERGES):
            raise InputError(f"--merge must be one of {', '.join(MERGES)}, not {self.merge!r}")
        if self.no_model and (self.merge == "model" or self.min_yield is not None):
            raise InputError(f"{'--merge model' if self.merge == 'model' else '--min-yield'} cannot go with --no-model")
        if self.no_model and self.whole_episodes:
            raise InputError("--whole-episodes cannot go with --no-model")
        require_range("--per-episode", self.per_episode, 1, 20)
        require_range("--min-yield", self.min_yield, 0, 1)
        require_patterns(self.redact)


def require_patterns(patterns: Sequence[str]) -> None:
    for pattern in patterns:
        try:
            if re.fullmatch(pattern, ""):
                raise InputError(f"--redact {pattern!r} matches empty text")
        except (re.error, OverflowError, RecursionError) as error:
            raise InputError(f"--redact {pattern!r} is not a regular expression: {error}") from error


@dataclass(frozen=True, kw_only=True)
class Delivery:
    """How guidelines are selected for a task.

    A field that is None comes from the store's calibration, or else from `DEFAULT_DELIVERY`. Every task gets the best
    `core` guidelines that have at least `core_tasks` tasks, and `top` more are picked for the task.
    """

    select: str | None = None
    budget: int | None = None
    core: int | None = None
    core_tasks: int | None = None
    top: int | None = None
    floor: float | None = None

    def __post_init__(self) -> None:
        if self.select not in (None, *SELECTIONS):
            raise InputError(f"--select must be one of {', '.join(SELECTIONS)}, not {self.select!r}")
        counts = {"--budget": self.budget, "--core": self.core, "--core-tasks": self.core_tasks, "--picks": self.top}
        for flag, count in counts.items():
            require_range(flag, count, 0, 10**9)
        require_range("--floor", self.floor, -1, 1)

    def given(self) -> dict[str, object]:
        return {name: value for name, value in vars(self).items() if value is not None}

    def over(self, other: "Delivery") -> "Delivery":
        return replace(other, **self.given())  # type: ignore[arg-type]


DEFAULT_DELIVERY = Delivery(select="cosine", core=2, core_tasks=3, top=5, floor=0.3)
DEFAULT_BUDGET = 512
"""The token budget of every selection except `all`, which has no budget unless one is given."""


@dataclass(frozen=True, kw_only=True)
class DeliveryOptions(Options):
    """An option that is not given comes from the store's calibration, if it has one for the model."""

    select: Annotated[str | None, Flag("Pick guidelines by cosine (default), llm, priority; or all.")] = None
    budget: Annotated[int | None, Flag("Most tokens of guidelines. Default: 512; none for all.", "TOKENS")] = None
    core: Annotated[int | None, Flag("Best guidelines that every task gets. Default: 2.")] = None
    core_tasks: Annotated[int | None, Flag("Tasks behind a core guideline. Default: 3.")] = None
    picks: Annotated[int | None, Flag("Guidelines picked for the task. Default: 5.")] = None
    floor: Annotated[float | None, Flag("Least cosine of a pick. Default: 0.3.")] = None

    def delivery(self) -> Delivery:
        return Delivery(
            select=self.select,
            budget=self.budget,
            core=self.core,
            core_tasks=self.core_tasks,
            top=self.picks,
            floor=self.floor,
        )


@dataclass(frozen=True, kw_only=True)
class CallOptions(Options):
    """How the model that writes guidelines is called."""

    max_calls: Annotated[int | None, Flag("Stop after this many model calls; the next run goes on.")] = None
    offline: Annotated[bool, Flag("Replay cached replies, and call no model.")] = False
    context_tokens: Annotated[
        int | None, Flag("Prompt and reply. Default: the model's, up to 8192; a server's 4096.")
    ] = None
    reply_tokens: Annotated[int, Flag("Longest reply of the model that writes guidelines.")] = 512
    retries: Annotated[int, Flag("Further calls after an invalid reply.")] = 2
    concurrency: Annotated[int, Flag("Calls at once; lower it if memory runs out.")] = 8

    def call_settings(self, seed: int) -> CallSettings:
        return CallSettings(**{field.name: getattr(self, field.name) for field in fields(CallOptions)}, seed=seed)
