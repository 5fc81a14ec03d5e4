"""The contract by which a kind of memory is used in answering."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, ClassVar

from agentmem_compilers.jobs.flags import Options

if TYPE_CHECKING:
    from agentmem_compilers.models.request import MemorySource
    from agentmem_compilers.models.runtime import Runtime
    from agentmem_stores.collection.records import View


@dataclass(frozen=True)
class Surroundings:
    """What a memory is told of the agent that opens it. `has_compiled` is true if any of its memories is compiled."""

    runtime: "Runtime"
    view: "View"
    reply_tokens: int
    has_compiled: bool
    budget: int | None = None  # of --context-budget


@dataclass(frozen=True, kw_only=True)
class Usage(Options, ABC):
    """The options with which `ask`, `chat`, `eval` and `serve` use one kind of memory.

    `artifacts` names the options that hold a path or a hub id. The first of them turns the memory on.
    """

    artifacts: ClassVar[tuple[str, ...]]

    @property
    def path(self) -> Path:
        return Path(getattr(self, self.artifacts[0]))

    @property
    def is_compiled(self) -> bool:
        """Whether the memory, as it is used, was trained on the base model's states."""
        return False

    def needs_engine(self, *, allow_model_mismatch: bool) -> bool:
        """Whether a server that has our plugin could be given more of this memory than its text."""
        return self.is_compiled

    def require_text(self) -> None:
        """Refuse if the memory cannot be given to a server that takes only text."""

    @abstractmethod
    def open(self, surroundings: Surroundings, stack: ExitStack) -> "MemorySource":
        """Open and check the memory, loading no model. `stack` closes its store."""

    @abstractmethod
    def watched_files(self) -> list[Path]:
        """The files whose change makes a server open the memory again."""

    def watcher(self) -> Callable[[], object]:
        """A function whose value changes when a server must open the memory again."""
        from agentmem_stores.atomic import file_state

        return lambda: {file: state for file in self.watched_files() if (state := file_state(file))}


def engine_advice(what: str, instead: str) -> str:
    return (
        f"{what} needs a local model, or vLLM with agentmem-vllm and VLLM_PLUGINS=agentmem, which the server at "
        f"--base-url is not; {instead}"
    )
