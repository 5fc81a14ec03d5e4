"""How an agent opens a document store, to read it as text or as soft tokens."""

from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING, ClassVar

from agentmem_compilers.jobs.usage import Surroundings, Usage, engine_advice
from agentmem_compilers.memorilla.options import DocumentOptions
from agentmem_stores.errors import InputError

if TYPE_CHECKING:
    from agentmem_compilers.models.request import MemorySource

_TEXT_MODES = ("rag", "full", "sentence")


class DocumentUsage(DocumentOptions, Usage):
    """`shortlist` defaults to the one that the module was trained with."""

    artifacts: ClassVar[tuple[str, ...]] = ("docs", "memorilla")

    @property
    def is_compiled(self) -> bool:
        return bool(self.memorilla) and self.mode not in _TEXT_MODES

    def needs_engine(self, *, allow_model_mismatch: bool) -> bool:
        return bool(self.memorilla)

    def require_text(self) -> None:
        if self.memorilla:
            raise InputError(engine_advice("--memorilla", "drop it"))

    def open(self, surroundings: Surroundings, stack: ExitStack) -> "MemorySource":
        from agentmem_compilers.memorilla.module_file import read_module
        from agentmem_compilers.memorilla.source import DocumentMemory, open_module
        from agentmem_compilers.models.retriever import Retriever
        from agentmem_stores.artifact_kinds import DOCUMENT_STORE
        from agentmem_stores.collection.reading import Collection

        retriever = Retriever(stack.enter_context(Collection(self.path, DOCUMENT_STORE)), surroundings.runtime)
        module = open_module(read_module(Path(self.memorilla)), retriever) if self.memorilla else None
        mode = self.mode or ("hybrid" if module else "rag")
        return DocumentMemory(retriever, module, mode, self, surroundings.view, reply_tokens=surroundings.reply_tokens)

    def watched_files(self) -> list[Path]:
        from agentmem_stores.collection.database import DATABASE

        return [self.path / DATABASE, Path(self.memorilla)] if self.memorilla else [self.path / DATABASE]
