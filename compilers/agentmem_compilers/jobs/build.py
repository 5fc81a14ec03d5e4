"""The contract of every build: it is planned with no model, and then its plan is checked or run."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import ClassVar, Generic, Protocol, TypeVar

from agentmem_compilers.jobs.make import MakeOptions, make_target
from agentmem_compilers.jobs.options import CommonOptions, ProgressOptions
from agentmem_compilers.progress import Note, Progress
from agentmem_stores.errors import GateError, UnfinishedError
from agentmem_stores.staleness import StaleError


@dataclass(frozen=True)
class BuildContext:
    """What a plan and its run share.

    `not_sources` may lie in a folder of sources, and are skipped. A build adds each file and folder that it reads to
    `read`, for Make. What a plan opens on `stack` stays open until the run has ended.
    """

    progress: Progress
    not_sources: tuple[Path, ...] = ()
    read: list[Path] = field(default_factory=list)
    stack: ExitStack = field(default_factory=ExitStack)


@dataclass(frozen=True)
class Staleness:
    """`reason` is false if the output is up to date. `record` is what `--check --json` prints."""

    reason: object
    record: Mapping[str, object]
    failed_gate: GateError | None = None

    def require_current(self, out: Path) -> None:
        if self.reason:
            raise self.reason if isinstance(self.reason, StaleError) else StaleError(out, self.reason)
        if self.failed_gate:
            raise self.failed_gate


@dataclass(frozen=True)
class Table:
    header: Sequence[str]
    rows: Sequence[Sequence[object]]


class Plan(Protocol):
    """A build's inputs, read and checked."""

    def staleness(self) -> Staleness:
        """Compare them with the output. Only a check calls this, so a run does not pay for it."""


class Outcome(Protocol):
    def record(self) -> object:
        """A build's result as `--json` prints it."""


BuildPlan = TypeVar("BuildPlan", bound=Plan)
Result = TypeVar("Result", bound=Outcome)


@dataclass(frozen=True, kw_only=True)
class BuildOptions(MakeOptions, CommonOptions, ProgressOptions):
    """The options of one build. Its command, its function and the method's own code all take this object."""

    @property
    def target(self) -> Path:
        """The artifact that the build writes."""
        raise NotImplementedError


class Build(BuildOptions, ABC, Generic[BuildPlan, Result]):
    """A build's options, joined to the code that plans and runs it. That code knows only the options.

    The class's docstring is the function's. The command's --help shows the `example`, and the `usual_flags` first.
    """

    example: ClassVar[str]
    usual_flags: ClassVar[Sequence[str]] = ()

    @abstractmethod
    def plan(self, context: BuildContext) -> BuildPlan:
        """Read and check the inputs. This loads no model, and writes nothing."""

    @abstractmethod
    def run(self, plan: BuildPlan, context: BuildContext) -> Result:
        """Do what the plan leaves to do. A `GateError` may carry the `result` that failed it."""

    @abstractmethod
    def summary(self, result: Result) -> Iterable[str | Table | Note]:
        """The result as the command prints it without `--json`. A note goes to stderr."""

    def left_undone(self, result: Result) -> str | None:
        """Why a build that kept its work must still be run again."""
        return None

    def staleness(self, progress: Progress, config: Path | None = None) -> Staleness:
        """Answer `--check`. `config` is the command's file of defaults."""
        context = BuildContext(progress, self.not_sources(config))
        with context.stack:
            return replace(self, check=True, force=False).plan(context).staleness()

    def make(
        self, progress: Progress, show: Callable[[Result], None] = lambda _: None, config: Path | None = None
    ) -> Result:
        """Plan and run. `show` gets the result even if a gate fails. With `check`, a stale output is an error."""
        build = replace(self, force=False) if self.check else self
        writes_nothing = self.check or getattr(self, "dry_run", False)
        with make_target(replace(self, check=writes_nothing), self.target, config) as read, ExitStack() as stack:
            context = BuildContext(progress, self.not_sources(config), read, stack)
            plan = build.plan(context)
            if self.check:
                plan.staleness().require_current(self.target)
            try:
                result = build.run(plan, context)
            except GateError as error:
                if hasattr(error, "result"):
                    show(error.result)
                raise
            show(result)
            if problem := self.left_undone(result):
                raise UnfinishedError(problem, result)
        return result
