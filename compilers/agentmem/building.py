"""What all builds share: checking, Make's files, and the way in which a function and its command run one."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Generic, TypeVar

from agentmem.errors import GateError, StaleError, UnfinishedError
from agentmem_compilers.jobs.make import MakeOptions, make_target
from agentmem_compilers.jobs.options import CommonOptions, ProgressOptions
from agentmem_compilers.progress import Progress

Result = TypeVar("Result")


@dataclass(frozen=True)
class BuildContext:
    """A build adds the files that it reads to `read`. `not_sources` may lie in a folder of sources, and are skipped."""

    progress: Progress
    not_sources: tuple[Path, ...] = ()
    read: list[Path] = field(default_factory=list)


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


@dataclass(frozen=True, kw_only=True)
class Build(MakeOptions, CommonOptions, ProgressOptions, ABC, Generic[Result]):
    """The options of one build, with the code that runs it. `config` is the command's file of defaults."""

    @property
    @abstractmethod
    def target(self) -> Path: ...

    @abstractmethod
    def _staleness(self, context: BuildContext) -> Staleness: ...

    @abstractmethod
    def _build(self, context: BuildContext) -> Result: ...

    def _left_undone(self, result: Result) -> str | None:
        """Why a build that kept its work must still be run again."""
        return None

    def staleness(self, progress: Progress, config: Path | None = None) -> Staleness:
        return replace(self, force=False)._staleness(BuildContext(progress, self.not_sources(config)))

    def run(
        self, progress: Progress, show: Callable[[Result], None] = lambda _: None, config: Path | None = None
    ) -> Result:
        """`show` gets the result even if a gate fails. With `check`, only an up-to-date output gives a result."""
        if self.check:
            self.staleness(progress, config).require_current(self.target)
        is_dry = self.check or getattr(self, "dry_run", False)
        with make_target(replace(self, check=is_dry), self.target, config) as read:
            build = replace(self, force=self.force and not self.check)
            try:
                result = build._build(BuildContext(progress, self.not_sources(config), read))
            except GateError as error:
                if hasattr(error, "result"):
                    show(error.result)
                raise
            show(result)
            if problem := self._left_undone(result):
                raise UnfinishedError(problem, result)
        return result
