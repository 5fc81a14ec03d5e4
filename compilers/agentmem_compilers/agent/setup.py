"""From the names of artifacts to an agent. A new kind of memory adds its settings here and nowhere else."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

from agentmem_compilers.agent.agent import Agent
from agentmem_compilers.guidelines.delivery.memory import GuidelineMemory
from agentmem_compilers.guidelines.settings import Delivery
from agentmem_compilers.lifecycle.memory import FactMemory
from agentmem_compilers.lifecycle.settings import RecallSettings
from agentmem_compilers.memorilla.memory import DocumentMemory, open_module
from agentmem_compilers.memorilla.settings import DocumentSettings
from agentmem_compilers.memorilla.shape import read_module
from agentmem_compilers.memorilla.store import KIND as DOCUMENT_STORE
from agentmem_compilers.models.memory import DEFAULT_SYSTEM, Memory
from agentmem_compilers.models.retriever import Retriever
from agentmem_compilers.models.runtime import Runtime
from agentmem_compilers.models.settings import ModelSettings, require_range
from agentmem_compilers.models.writer import Decoding
from agentmem_compilers.progress import Progress, silent
from agentmem_compilers.skill.memory import SkillMemory
from agentmem_compilers.team.forming import form_team
from agentmem_compilers.team.settings import TeamSettings
from agentmem_stores.collection.reading import Collection
from agentmem_stores.collection.records import View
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
    docs: Path | None = None
    memorilla: Path | None = None
    documents: DocumentSettings = field(default_factory=DocumentSettings)
    view: View = field(default_factory=View)
    guidelines: Path | None = None
    delivery: Delivery = field(default_factory=Delivery)
    facts: Path | None = None
    recall: RecallSettings = field(default_factory=RecallSettings)
    team: TeamSettings | None = None
    max_skills: int = 1

    def __post_init__(self) -> None:
        require_range("--max-skills", self.max_skills, 1, 16)
        if (self.skill or self.as_text) and not self.skills:
            raise InputError(f"{'--skill' if self.skill else '--as-text'} needs --skills, the library to take it from")
        if not self.docs and (self.memorilla or self.documents.mode):
            raise InputError(f"{'--memorilla' if self.memorilla else '--mode'} needs --docs, the store to read")
        if self.documents.mode in ("soft", "hybrid") and not self.memorilla:
            raise InputError(f"--mode {self.documents.mode} needs --memorilla; make a module with build-memorilla")
        if self.recall.as_of and not self.facts:
            raise InputError("--as-of needs --facts, the store whose past to read")
        if self.models.base_url and self.memorilla:
            raise InputError("--memorilla needs a local model; drop it or --base-url")
        if self.models.base_url and self.team and self.team.kind == "latent":
            raise InputError("--team latent needs a local model; drop --base-url or use --team text")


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
            memories.append(
                SkillMemory(library, runtime, skill=settings.skill, as_text=settings.as_text, most=settings.max_skills)
            )
        if settings.docs:
            retriever = Retriever(runtime.enter_context(Collection(settings.docs, DOCUMENT_STORE)), runtime)
            module = open_module(read_module(settings.memorilla), retriever) if settings.memorilla else None
            mode = settings.documents.mode or ("hybrid" if module else "rag")
            reply_tokens = settings.decoding.max_new_tokens
            memories.append(
                DocumentMemory(retriever, module, mode, settings.documents, settings.view, reply_tokens=reply_tokens)
            )
        if settings.facts:
            memories.append(FactMemory.open(settings.facts, settings.recall, settings.view, runtime))
        if settings.guidelines:
            memories.append(GuidelineMemory.open(settings.guidelines, settings.delivery, runtime))
        for memory in memories:
            memory.prepare(questions)
        team = settings.team and form_team(runtime, settings.team, settings.decoding.max_new_tokens)
        yield Agent(team or runtime.writer, memories, settings.system, settings.decoding)
