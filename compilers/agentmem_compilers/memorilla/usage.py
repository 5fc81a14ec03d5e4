"""The options with which an agent reads a document store, as text or as soft tokens."""

from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, ClassVar

from agentmem_compilers.jobs.flags import Flag, PathLike
from agentmem_compilers.jobs.usage import Surroundings, Usage, engine_advice
from agentmem_stores.errors import InputError

if TYPE_CHECKING:
    from agentmem_compilers.models.request import MemorySource

MODES = ("rag", "soft", "hybrid", "full", "sentence")
_TEXT_MODES = ("rag", "full", "sentence")
MAX_SHORTLIST = 1_000_000


@dataclass(frozen=True, kw_only=True)
class DocumentUsage(Usage):
    """`shortlist` defaults to the one that the module was trained with."""

    artifacts: ClassVar[tuple[str, ...]] = ("docs", "memorilla")

    docs: Annotated[PathLike | None, Flag("Document store to answer from.")] = None
    memorilla: Annotated[PathLike | None, Flag("Module that reads the store as soft tokens.")] = None
    mode: Annotated[
        str | None, Flag("rag, sentence, soft, hybrid or full. Default: hybrid with a module.", choices=MODES)
    ] = None
    passages: Annotated[int, Flag("Passages given as text.", within=(1, 1000))] = 3
    memory_tokens: Annotated[int | None, Flag("Most tokens of passages a question.", within=(1, 10**7))] = None
    shortlist: Annotated[int | None, Flag("Passages the module reads; 0 is all.", within=(0, MAX_SHORTLIST))] = None
    token_price: Annotated[float | None, Flag("Accuracy that hybrid trades for a token.", within=(0, 1))] = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if not self.docs and (self.memorilla or self.mode):
            raise InputError(f"{'--memorilla' if self.memorilla else '--mode'} needs --docs, the store to read")
        if self.mode in ("soft", "hybrid") and not self.memorilla:
            raise InputError(f"--mode {self.mode} needs --memorilla; make a module with build-memorilla")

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
