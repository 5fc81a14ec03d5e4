"""Compiled memories for LLM agents. Importing this loads no torch."""

from __future__ import annotations

from contextlib import AbstractContextManager
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any

from agentmem_compilers.models.memory import DEFAULT_SYSTEM

if TYPE_CHECKING:
    from agentmem.memory import Memory
    from agentmem_compilers.agent.attaching import Attachment

__all__ = ["Memory", "attach"]


def __getattr__(name: str) -> Any:
    """The stores load only for a program that uses them."""
    if name != "Memory":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from agentmem.memory import Memory

    return Memory


def attach(
    model: Any,
    tokenizer: Any,
    library: str | PathLike[str],
    skill: str | None = None,
    *,
    system: str = DEFAULT_SYSTEM,
    allow_model_mismatch: bool = False,
) -> AbstractContextManager[Attachment]:
    """Give a skill to your own transformers model for one `with` block. The model is left as it was found.

    Args:
        model: A causal language model with the weights that the library was compiled for.
        tokenizer: Its tokenizer.
        library: A folder that `compile-skill` wrote.
        skill: A name, or several with commas. A library with one skill needs none.
        system: The system instruction of your prompts.
        allow_model_mismatch: Accept other weights of the same shape, such as a quantised copy.

    Example:
        with agentmem.attach(model, tokenizer, "lib", skill="support") as attached:
            output = model.generate(**attached.encode(["Where is my parcel?"]), max_new_tokens=64)
    """
    from agentmem_compilers.agent.attaching import attached

    return attached(model, tokenizer, Path(library), skill, system, allow_model_mismatch)
