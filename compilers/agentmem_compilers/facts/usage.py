"""The options with which an agent uses a fact store."""

from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated, ClassVar

from agentmem_compilers.facts.settings import RecallSettings
from agentmem_compilers.jobs.flags import Flag, PathLike
from agentmem_compilers.jobs.usage import Surroundings, Usage
from agentmem_compilers.models.request import MemorySource
from agentmem_stores.errors import InputError


@dataclass(frozen=True, kw_only=True)
class FactUsage(Usage):
    artifacts: ClassVar[tuple[str, ...]] = ("facts",)

    facts: Annotated[PathLike | None, Flag("Fact store: its adapter, and the facts that bear on a question.")] = None
    as_of: Annotated[str | None, Flag("Answer from the facts that held then.", "DATE")] = None
    max_facts: Annotated[
        int | None, Flag("Most facts a question, besides the profile. Default: 3, and 6 linked ones.", within=(1, 1000))
    ] = None
    fact_floor: Annotated[float, Flag("Least cosine of a fact.", within=(-1, 1))] = 0.35
    max_turns: Annotated[int, Flag("Most past exchanges a question.", within=(0, 1000))] = 3
    no_adapter: Annotated[bool, Flag("Use the base model, with every fact searchable.")] = False

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.recall.as_of and not self.facts:
            raise InputError("--as-of needs --facts, the store whose past to read")

    @property
    def recall(self) -> RecallSettings:
        as_of = str(self.as_of) if self.as_of else None
        recall = RecallSettings(floor=self.fact_floor, as_of=as_of, adapter=not self.no_adapter, turns=self.max_turns)
        return recall if self.max_facts is None else replace(recall, count=self.max_facts, links=0)

    def needs_engine(self, *, allow_model_mismatch: bool) -> bool:
        """With --allow-model-mismatch, the server's model is taken to have the adapter already."""
        from agentmem_stores.facts.ledger import FactStore

        if self.no_adapter or self.as_of or allow_model_mismatch:
            return False
        with FactStore(self.path) as store:
            return bool(store.version)

    def open(self, surroundings: Surroundings, stack: ExitStack) -> MemorySource:
        from agentmem_compilers.facts.source import FactMemory

        memory = FactMemory.open(self.path, self.recall, surroundings.view, surroundings.runtime, stack)
        return replace(memory, is_beside_compiled=surroundings.has_compiled)

    def watched_files(self) -> list[Path]:
        from agentmem_stores.collection.database import DATABASE

        return [self.path / DATABASE]
