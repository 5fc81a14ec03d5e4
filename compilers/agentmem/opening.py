"""Opening a trained policy, or a bank that several models share."""

from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Annotated

from agentmem_compilers.jobs.flags import Flag, PathLike
from agentmem_compilers.jobs.keywords import taking
from agentmem_compilers.jobs.options import CommonOptions, ProgressOptions

if TYPE_CHECKING:
    from agentmem_compilers.memorilla.reward.policy import Policy
    from agentmem_compilers.romem.shared_memory import SharedMemory


@dataclass(frozen=True, kw_only=True)
class OpenPolicy(CommonOptions, ProgressOptions):
    module: Annotated[PathLike, Flag("A module that was trained with `env`.")] = field(kw_only=False)


@taking(OpenPolicy)
def open_policy(options: OpenPolicy) -> "AbstractContextManager[Policy]":
    """Load a module that `build_memorilla` trained by reward, and the model that it was trained for.

    Returns:
        For a `with` block, a policy whose `choose` takes a `Situation` and returns the likeliest of its actions.

    Example:
        with agentmem.open_policy("player.safetensors") as policy:
            history = (agentmem.Move("A sign says: blue.", "walk on"),)
            print(policy.choose(agentmem.Situation(history, "You see three doors.", ("open red", "open blue"))))
    """
    from agentmem_compilers.memorilla.reward.policy import load_policy

    return load_policy(options.module, options.models, options.reporter)


@dataclass(frozen=True, kw_only=True)
class OpenMemory(CommonOptions, ProgressOptions):
    operators: Annotated[PathLike, Flag("The file from `train_romem`.")] = field(kw_only=False)
    bank: Annotated[PathLike, Flag("The bank's folder, which the first write creates.")] = field(kw_only=False)
    pool: Annotated[PathLike | None, Flag("A pool file with the profiles of new models.")] = None


@taking(OpenMemory)
def open_memory(options: OpenMemory) -> "AbstractContextManager[SharedMemory]":
    """Open a bank of notes that several models share. The operators' own models load on first need.

    Returns:
        For a `with` block, a memory with `write(entries)` and `read(reader, question)`.

    Example:
        with agentmem.open_memory("operators.safetensors", "bank") as memory:
            memory.write([agentmem.Entry("big-model", "Who built the mill?", "The abbey built it.", "The abbey")])
            print(memory.read("small-model", "Who owned the mill?").text)
    """
    from agentmem_compilers.romem.shared_memory import open_shared_memory
    from agentmem_stores.sources.kinds import POOL_MODEL

    pool = options.read(options.pool, POOL_MODEL, options.reporter).items if options.pool else []
    return open_shared_memory(options.operators, options.bank, pool, options.models, options.reporter)
