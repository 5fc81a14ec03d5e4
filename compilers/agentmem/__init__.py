"""Compiled memories for LLM agents. Each build has a function with its command's name, and its flags as keywords.

Nothing here imports torch until a model is needed. Expected failures are in `agentmem.errors`.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from agentmem import errors as errors

if TYPE_CHECKING:
    from agentmem.answering import load
    from agentmem.attaching import attach
    from agentmem.documents import encode_docs
    from agentmem.evaluation import evaluate
    from agentmem.facts import consolidate, route
    from agentmem.guidelines import extract_guidelines
    from agentmem.memorilla import build_memorilla
    from agentmem.memory import Memory
    from agentmem.romem import train_romem
    from agentmem.skills import compile_skill

_MODULES = {
    "compile_skill": "skills",
    "encode_docs": "documents",
    "build_memorilla": "memorilla",
    "route": "facts",
    "consolidate": "facts",
    "extract_guidelines": "guidelines",
    "train_romem": "romem",
    "evaluate": "evaluation",
    "load": "answering",
    "attach": "attaching",
    "Memory": "memory",
}
__all__ = [
    "Memory",
    "attach",
    "build_memorilla",
    "compile_skill",
    "consolidate",
    "encode_docs",
    "evaluate",
    "extract_guidelines",
    "load",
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
        return getattr(import_module(f"{__name__}.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return [*__all__, "errors"]
