"""The options of `mcp`."""

from dataclasses import dataclass, replace
from typing import Annotated

from agentmem_compilers.guidelines.options import DeliveryOptions
from agentmem_compilers.jobs.flags import Flag, ModelName, PathLike, as_name
from agentmem_compilers.jobs.options import CommonOptions, ViewOptions
from agentmem_compilers.models.settings import ModelSettings
from agentmem_stores.errors import InputError


@dataclass(frozen=True, kw_only=True)
class ToolOptions(ViewOptions, DeliveryOptions, CommonOptions):
    """The owner sets the scope, and no tool takes it as an argument, so that no prompt can reach another scope."""

    docs: Annotated[PathLike | None, Flag("Document store to search.")] = None
    facts: Annotated[PathLike | None, Flag("Facts and conversations to recall, add to and forget.")] = None
    guidelines: Annotated[PathLike | None, Flag("Guideline store to read, add runs to and vote in.")] = None
    romem: Annotated[PathLike | None, Flag("Operators that write and read --bank.")] = None
    bank: Annotated[PathLike | None, Flag("Bank of notes shared between models.")] = None
    read_only: Annotated[bool, Flag("Offer no tool that writes.")] = False
    hold: Annotated[bool, Flag("Keep new guidelines back until they are reviewed.")] = False
    sessions: Annotated[bool, Flag("Show the users' turns in --guidelines, for the agent to draw lessons.")] = False
    reranker: Annotated[ModelName | None, Flag("Cross-encoder for documents' best hits.", "MODEL")] = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if bool(self.romem) != bool(self.bank):
            raise InputError("--romem and --bank go together")
        if self.sessions and (not self.guidelines or self.read_only or self.scope):
            raise InputError("--sessions needs --guidelines, and takes neither --read-only nor --scope")
        if not (self.docs or self.facts or self.guidelines or self.romem):
            raise InputError("name a store: --docs, --facts, --guidelines, or --romem with --bank")

    @property
    def models(self) -> ModelSettings:
        return replace(super().models, reranker=as_name(self.reranker))
