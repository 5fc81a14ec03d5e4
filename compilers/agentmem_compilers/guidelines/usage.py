"""The options with which an agent uses a guideline store."""

from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, ClassVar

from agentmem_compilers.guidelines.options import DeliveryOptions
from agentmem_compilers.jobs.flags import Flag, PathLike
from agentmem_compilers.jobs.usage import Surroundings, Usage
from agentmem_stores.errors import AgentmemError

if TYPE_CHECKING:
    from agentmem_compilers.models.request import MemorySource


@dataclass(frozen=True, kw_only=True)
class GuidelineUsage(DeliveryOptions, Usage):
    artifacts: ClassVar[tuple[str, ...]] = ("guidelines",)

    guidelines: Annotated[PathLike | None, Flag("Guideline store; picks some for each question.")] = None

    def open(self, surroundings: Surroundings, stack: ExitStack) -> "MemorySource":
        from agentmem_compilers.guidelines.delivery.source import GuidelineMemory

        return GuidelineMemory.open(self.path, self, surroundings.runtime)

    def watched_files(self) -> list[Path]:
        from agentmem_stores.collection.database import DATABASE
        from agentmem_stores.guidelines.database import GuidelineStore
        from agentmem_stores.guidelines.review import review_path

        files = [self.path / DATABASE]
        with suppress(AgentmemError), GuidelineStore(self.path) as store:
            files.append(review_path(store))
        return files
