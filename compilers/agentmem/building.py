"""What all builds share: checking, Make's files, and the way in which a function and its command run one."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Generic, TypeVar

from agentmem.errors import GateError, UnfinishedError
from agentmem_compilers.jobs.build import BuildContext, Staleness
from agentmem_compilers.jobs.make import MakeOptions, make_target
from agentmem_compilers.jobs.options import CommonOptions, ProgressOptions
from agentmem_compilers.progress import Progress

Result = TypeVar("Result")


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

    def make(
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
