"""`agentmem.attach`: a skill on the caller's own transformers model."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

from agentmem_compilers.jobs.flags import PathLike
from agentmem_compilers.jobs.keywords import naming_keywords
from agentmem_compilers.models.request import DEFAULT_SYSTEM

if TYPE_CHECKING:
    from agentmem_compilers.agent.attaching import Attachment


@contextmanager
def attach(
    model: Any,
    tokenizer: Any,
    library: PathLike,
    skill: str | None = None,
    *,
    system: str = DEFAULT_SYSTEM,
    allow_model_mismatch: bool = False,
) -> "Iterator[Attachment]":
    """Give a skill to your own transformers model for one `with` block. The model is left as it was found.

    Args:
        model: A causal language model with the weights that the library was compiled for.
        tokenizer: Its tokenizer.
        library: A folder that `compile-skill` wrote.
        skill: A name, or several with commas. A library with one skill needs none.
        system: The system instruction of your prompts.
        allow_model_mismatch: Accept other weights of the same shape, such as a quantised copy.

    Example:
        with agentmem.attach(model, tokenizer, "lib", skill="shop-support") as attached:
            output = model.generate(**attached.encode(["Where is my parcel?"]), max_new_tokens=64)
    """
    from agentmem_compilers.agent.attaching import attached

    with (
        naming_keywords({"skill", "system", "allow_model_mismatch"}),
        attached(model, tokenizer, Path(library), skill, system, allow_model_mismatch) as attachment,
    ):
        yield attachment
