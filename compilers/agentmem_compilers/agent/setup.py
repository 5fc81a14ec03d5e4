"""From the names of artifacts to an agent. A new kind of memory adds its settings here and nowhere else."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

from agentmem_compilers.agent.agent import Agent
from agentmem_compilers.models.memory import DEFAULT_SYSTEM, Memory
from agentmem_compilers.models.runtime import Runtime
from agentmem_compilers.models.settings import ModelSettings
from agentmem_compilers.models.writer import Decoding
from agentmem_compilers.progress import Progress, silent
from agentmem_compilers.skill.memory import SkillMemory
from agentmem_stores.errors import InputError
from agentmem_stores.skill_library import open_library
from agentmem_stores.sources.questions import Question


@dataclass(frozen=True, kw_only=True)
class AgentSettings:
    """With no memory named, the bare model answers."""

    skills: Path | None = None
    skill: str | None = None
    as_text: bool = False
    system: str = DEFAULT_SYSTEM
    decoding: Decoding = field(default_factory=Decoding)
    models: ModelSettings = field(default_factory=ModelSettings)

    def __post_init__(self) -> None:
        if (self.skill or self.as_text) and not self.skills:
            raise InputError(f"{'--skill' if self.skill else '--as-text'} needs --skills, the library to take it from")


@contextmanager
def open_agent(
    settings: AgentSettings, progress: Progress = silent, questions: Sequence[Question] | None = None
) -> Iterator[Agent]:
    """Check the artifacts, then load the models.

    Given the `questions` to come, it checks those first too, and loads only what they need.
    """
    with Runtime(settings.models, progress) as runtime:
        memories: list[Memory] = []
        if settings.skills:
            library = open_library(settings.skills).require_sound()
            memories.append(SkillMemory(library, runtime, skill=settings.skill, as_text=settings.as_text))
        for memory in memories:
            memory.prepare(questions)
        yield Agent(runtime.writer, memories, settings.system, settings.decoding)
