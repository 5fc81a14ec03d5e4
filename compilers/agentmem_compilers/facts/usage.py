"""How an agent opens a fact store, and follows its changes."""

from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import ClassVar

from agentmem_compilers.facts.options import FactOptions
from agentmem_compilers.jobs.usage import Surroundings, Usage
from agentmem_compilers.models.request import MemorySource


class FactUsage(FactOptions, Usage):
    artifacts: ClassVar[tuple[str, ...]] = ("facts",)

    def needs_engine(self, *, allow_model_mismatch: bool) -> bool:
        """With --allow-model-mismatch, the server's model is taken to have the adapter already."""
        from agentmem_stores.facts.ledger import FactStore

        if self.no_adapter or self.as_of or allow_model_mismatch:
            return False
        with FactStore(self.path) as store:
            return bool(store.version)

    def open(self, surroundings: Surroundings, stack: ExitStack) -> MemorySource:
        from agentmem_compilers.facts.source import FactMemory

        return FactMemory.open(self, surroundings, stack)

    def watched_files(self) -> list[Path]:
        from agentmem_stores.collection.database import DATABASE

        return [self.path / DATABASE]

    def watcher(self) -> Callable[[], object]:
        """Return a function whose value changes when a server must open the store again."""
        from agentmem_stores.facts.ledger import store_watcher

        return store_watcher(self.path)
