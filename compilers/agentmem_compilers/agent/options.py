"""The options that `ask`, `chat`, `eval`, `serve` and `agentmem.load` share."""

import os
from dataclasses import dataclass, fields, replace
from typing import Annotated

from agentmem_compilers.facts.usage import FactUsage
from agentmem_compilers.guidelines.usage import GuidelineUsage
from agentmem_compilers.jobs.flags import Flag, ModelName, PathLike, as_name, valid_text
from agentmem_compilers.jobs.options import CommonOptions, ProgressOptions, ViewOptions
from agentmem_compilers.jobs.usage import Usage
from agentmem_compilers.memorilla.usage import DocumentUsage
from agentmem_compilers.models.generator import Decoding
from agentmem_compilers.models.request import DEFAULT_SYSTEM
from agentmem_compilers.models.settings import ModelSettings
from agentmem_compilers.skill.usage import SkillUsage
from agentmem_compilers.team.settings import TeamOptions
from agentmem_stores.errors import InputError

FALLBACK_KEY = "AGENTMEM_FALLBACK_KEY"


@dataclass(frozen=True, kw_only=True)
class MemoryOptions(SkillUsage, DocumentUsage, FactUsage, GuidelineUsage):
    """Each base is a kind of memory. Their text appears in a prompt in this order."""

    def usages(self) -> dict[str, Usage]:
        """The options of each memory that is turned on, by the option that does so."""
        kinds: tuple[type[Usage], ...] = MemoryOptions.__bases__
        return {
            kind.artifacts[0]: kind(**{field.name: getattr(self, field.name) for field in fields(kind)})
            for kind in kinds
            if getattr(self, kind.artifacts[0])
        }


@dataclass(frozen=True, kw_only=True)
class PromptOptions(MemoryOptions, ViewOptions, CommonOptions):
    """What makes a prompt, and how one model replies to it. With no memory named, the bare model answers."""

    system: Annotated[str, Flag("System instruction.")] = DEFAULT_SYSTEM
    system_file: Annotated[PathLike | None, Flag("Read the system instruction from this file.")] = None
    tools: Annotated[PathLike | None, Flag("Tools that the model may call. Default: the skill's.")] = None
    tool_choice: Annotated[str | None, Flag("auto (default), none, required, or a tool's name.")] = None
    max_new_tokens: Annotated[int, Flag("Longest reply.")] = Decoding.max_new_tokens
    temperature: Annotated[float, Flag("0 is greedy.")] = Decoding.temperature
    batch_size: Annotated[int, Flag("Questions at once; lower it if memory runs out.", within=(1, 4096))] = (
        Decoding.batch_size
    )
    context_budget: Annotated[
        int | None, Flag("Most tokens that all memories add to a prompt.", "TOKENS", within=(0, 10**9))
    ] = None
    reranker: Annotated[ModelName | None, Flag("Cross-encoder for documents' best hits.", "MODEL")] = None
    allow_model_mismatch: Annotated[bool, Flag("Serve a converted or quantised copy of the artifact's model.")] = False

    def __post_init__(self) -> None:
        super().__post_init__()
        if valid_text(self.system, "--system") != DEFAULT_SYSTEM and self.system_file is not None:
            raise InputError("give either --system or --system-file")

    @property
    def models(self) -> ModelSettings:
        return replace(super().models, allow_model_mismatch=self.allow_model_mismatch, reranker=as_name(self.reranker))

    @property
    def decoding(self) -> Decoding:
        return Decoding(self.max_new_tokens, self.temperature, self.seed, self.batch_size)


@dataclass(frozen=True, kw_only=True)
class AgentOptions(PromptOptions, TeamOptions, ProgressOptions):
    """The same, for one model or a team."""

    def __post_init__(self) -> None:
        super().__post_init__()
        others = [*(name for name in self.usages() if name != "skills"), *(["team"] if self.team else [])]
        if self.fallback_url and others:
            raise InputError(f"--fallback-url takes no --{others[0]}: the guard's bound was not measured with it")

    @property
    def fallback_key_name(self) -> str:
        """The variable with the fallback's API key. Beside --base-url, the usual one holds that server's."""
        return FALLBACK_KEY if self.base_url or os.environ.get(FALLBACK_KEY) else "OPENAI_API_KEY"
