"""Compiled memories for LLM agents. Each build has a function with its command's name, and its flags as keywords.

Nothing here imports torch until a model is needed. Expected failures are in `agentmem.errors`.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from agentmem import errors as errors

if TYPE_CHECKING:
    from agentmem.answering import deliver, evaluate, load
    from agentmem.attaching import attach
    from agentmem.builds import (
        build_memorilla,
        compile_skill,
        consolidate,
        encode_docs,
        extract_guidelines,
        route,
        train_romem,
    )
    from agentmem.opening import open_memory, open_policy
    from agentmem_compilers.memorilla.games import Move, Situation, Turn
    from agentmem_compilers.workflows.async_memory import AsyncMemory
    from agentmem_compilers.workflows.memory import Memory
    from agentmem_stores.bank import Entry

_MODULES = {
    "compile_skill": "agentmem.builds",
    "encode_docs": "agentmem.builds",
    "build_memorilla": "agentmem.builds",
    "route": "agentmem.builds",
    "consolidate": "agentmem.builds",
    "extract_guidelines": "agentmem.builds",
    "train_romem": "agentmem.builds",
    "evaluate": "agentmem.answering",
    "load": "agentmem.answering",
    "deliver": "agentmem.answering",
    "attach": "agentmem.attaching",
    "Memory": "agentmem_compilers.workflows.memory",
    "AsyncMemory": "agentmem_compilers.workflows.async_memory",
    "open_memory": "agentmem.opening",
    "Entry": "agentmem_stores.bank",
    "open_policy": "agentmem.opening",
    "Situation": "agentmem_compilers.memorilla.games",
    "Move": "agentmem_compilers.memorilla.games",
    "Turn": "agentmem_compilers.memorilla.games",
}
__all__ = [
    "AsyncMemory",
    "Entry",
    "Memory",
    "Move",
    "Situation",
    "Turn",
    "attach",
    "build_memorilla",
    "compile_skill",
    "consolidate",
    "deliver",
    "encode_docs",
    "evaluate",
    "extract_guidelines",
    "load",
    "open_memory",
    "open_policy",
    "route",
    "train_romem",
]

if not TYPE_CHECKING:  # a type checker would otherwise accept any misspelled name

    def __getattr__(name: str) -> Any:
        """A name's module is imported at its first use, so that a program pays only for what it calls."""
        if name not in _MODULES:
            raise AttributeError(
                f"module {__name__!r} has no attribute {name!r}", name=name, obj=import_module(__name__)
            )
        return getattr(import_module(_MODULES[name]), name)


def __dir__() -> list[str]:
    return [*__all__, "errors"]
