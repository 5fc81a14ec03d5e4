"""A fact store that stays open in a program or a server, for all its threads."""

import threading
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path

from agentmem_compilers.facts.conversations.extraction import Write, WrittenFacts, write_facts
from agentmem_compilers.facts.conversations.keeping import store_queued
from agentmem_compilers.facts.recall.ranking import FactRetriever
from agentmem_compilers.facts.routing.intake import new_store
from agentmem_compilers.models.runtime import Runtime
from agentmem_stores.atomic import file_state
from agentmem_stores.collection.database import DATABASE
from agentmem_stores.facts.incoming import queued_entries
from agentmem_stores.facts.ledger import FactStore
from agentmem_stores.reopening import Reopening


class FactFolder:
    """The store need not exist yet: the first write creates it. Each call sees what other processes have written."""

    def __init__(self, path: Path, runtime: Runtime) -> None:
        self.path, self.runtime = path, runtime
        self._lock = threading.RLock()
        self._retriever = Reopening(self._inode, self._open)
        self._retriever.reopen()  # a folder that holds something else is refused at once

    def close(self) -> None:
        with self._lock:
            self._retriever.close()

    @contextmanager
    def retriever(self) -> Iterator[FactRetriever | None]:
        """Yield the one retriever, to one thread at a time, or None while there is no store."""
        with self._lock:
            yield self._retriever.current()

    def writable(self) -> FactStore:
        """Open a separate connection for a write, so that no search waits for it."""
        with self.retriever() as retriever:
            return FactStore(self.path) if retriever else new_store(self.path, self.runtime)

    def store_queued(self) -> list[int]:
        """Encode and store the conversations that wait in the queue, and return their turns' keys."""
        if not queued_entries(self.path):
            return []
        with self.writable() as store:
            return store_queued(store, self.runtime)

    def write_facts(self, keys: Sequence[int], write: Write, batch_size: int) -> WrittenFacts:
        """Have a model write facts from those of these turns that no model has read yet."""
        with self.writable() as store:
            return write_facts(store, self.runtime, keys, write, batch_size)

    def _inode(self) -> int | None:
        """An open store sees others' writes, so it keeps its cached vectors until its file is replaced."""
        state = file_state(self.path / DATABASE)
        return state[0] if state else None

    def _open(self, stack: ExitStack) -> FactRetriever | None:
        if self._inode() is None:
            return None
        return FactRetriever(stack.enter_context(FactStore(self.path)), self.runtime)
