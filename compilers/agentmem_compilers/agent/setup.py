"""From the names of artifacts to an agent. A new kind of memory adds its settings here and nowhere else."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from agentmem_compilers.agent.agent import Agent
from agentmem_compilers.agent.budget import Budget
from agentmem_compilers.documents import KIND as DOCUMENT_STORE
from agentmem_compilers.facts.settings import RecallSettings
from agentmem_compilers.facts.source import FactMemory
from agentmem_compilers.guidelines.delivery.source import GuidelineMemory
from agentmem_compilers.guidelines.settings import Delivery
from agentmem_compilers.memorilla.settings import DocumentSettings
from agentmem_compilers.memorilla.shape import read_module
from agentmem_compilers.memorilla.source import DocumentMemory, open_module
from agentmem_compilers.models.generator import Decoding, TextGenerator
from agentmem_compilers.models.hub import find_artifact
from agentmem_compilers.models.llm.calling.lark import checked_tools, enforceable
from agentmem_compilers.models.request import DEFAULT_SYSTEM, MemorySource
from agentmem_compilers.models.retriever import Retriever
from agentmem_compilers.models.runtime import Runtime
from agentmem_compilers.models.settings import ModelSettings, require_range
from agentmem_compilers.progress import Note, Progress, silent
from agentmem_compilers.skill.source import SkillMemory
from agentmem_compilers.team.forming import form_team
from agentmem_compilers.team.settings import TeamSettings
from agentmem_stores.collection.reading import Collection
from agentmem_stores.collection.records import View
from agentmem_stores.errors import InputError
from agentmem_stores.facts.ledger import FactStore
from agentmem_stores.skill_library import open_library
from agentmem_stores.sources.questions import Question
from agentmem_stores.tools.definitions import AUTO, Toolset

_AS_TEXT = ("rag", "passage", "sentence", "full")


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
    context_budget: int | None = None
    tools: Path | None = None
    tool_choice: str | None = None
    encoding: str = "utf-8"

    @property
    def kinds(self) -> list[str]:
        """The kinds of memory that are set, in the order in which their text appears in a prompt."""
        return [kind for kind in ("skills", "docs", "facts", "guidelines") if getattr(self, kind)]

    @property
    def has_compiled(self) -> bool:
        """Whether a memory in use was trained on the base model's states."""
        return bool((self.skills and not self.as_text) or (self.memorilla and self.documents.mode not in _AS_TEXT))

    def __post_init__(self) -> None:
        require_range("--max-skills", self.max_skills, 1, 16)
        require_range("--context-budget", self.context_budget, 0, 10**9)
        if (self.skill or self.as_text) and not self.skills:
            raise InputError(f"{'--skill' if self.skill else '--as-text'} needs --skills, the library to take it from")
        if self.tool_choice and not (self.tools or self.skills):
            raise InputError("--tool-choice needs --tools, or --skills with a skill that has tools")
        if self.tools and self.team:
            raise InputError("a team cannot call tools; drop --team or --tools")
        if not self.docs and (self.memorilla or self.documents.mode):
            raise InputError(f"{'--memorilla' if self.memorilla else '--mode'} needs --docs, the store to read")
        if self.documents.mode in ("soft", "hybrid") and not self.memorilla:
            raise InputError(f"--mode {self.documents.mode} needs --memorilla; make a module with build-memorilla")
        if self.recall.as_of and not self.facts:
            raise InputError("--as-of needs --facts, the store whose past to read")
        if self.models.text_only and (self.memorilla or self.team):
            raise InputError(f"{'--team' if self.team else '--memorilla'} needs a local model, and gives no text alone")
        if (self.models.base_url or self.models.engine) and self.team and self.team.kind == "latent":
            raise InputError("--team latent needs a local model; drop --base-url or use --team text")


@contextmanager
def open_agent(
    settings: AgentSettings, progress: Progress = silent, questions: Sequence[Question] | None = None
) -> Iterator[Agent]:
    """Check the artifacts, then load the models.

    If the `questions` are known in advance, they are checked first too, and only what they need is loaded.
    """
    settings = with_local_artifacts(settings, progress)
    settings = for_engine(settings, settings.models.base_url) or settings
    toolset = toolset_of(settings, progress)
    for question in questions or ():
        require_tools(question, toolset)
    with Runtime(settings.models, progress) as runtime:
        memories = [open_memory(kind, settings, runtime, runtime) for kind in settings.kinds]
        for memory in memories:
            memory.prepare(questions)
        warn_of_adapter(settings, memories, progress)
        budget = Budget.of(runtime, settings.context_budget, settings.decoding.max_new_tokens)
        writer = generator_of(settings, runtime)
        model = settings.models.model or (runtime.files("model").location if runtime.has_need("model") else "")
        yield Agent(writer, memories, settings.system, settings.decoding, budget, toolset, settings.tool_choice, model)


def for_engine(settings: AgentSettings, url: str | None) -> AgentSettings | None:
    """The settings for a vLLM server that has our plugin. None if the server is to be sent only text."""
    if not url or not (settings.has_compiled or settings.memorilla or _has_adapter(settings)):
        return None
    from agentmem_compilers.models.remote.vllm.handshake import on_engine, shake_hands

    if engine := shake_hands(url):
        return replace(settings, models=on_engine(settings.models, engine))
    if settings.has_compiled or settings.memorilla:
        what, instead = ("--memorilla", "drop it") if settings.memorilla else ("a compiled skill", "add --as-text")
        raise InputError(
            f"{what} needs a local model, or vLLM with agentmem-vllm and VLLM_PLUGINS=agentmem, which the server at "
            f"--base-url is not; {instead}"
        )
    return None


def _has_adapter(settings: AgentSettings) -> bool:
    """Whether a fact adapter must be applied. With --allow-model-mismatch, the server's model is taken to have it."""
    recall = settings.recall
    if not settings.facts or not recall.adapter or recall.as_of or settings.models.allow_model_mismatch:
        return False
    with FactStore(settings.facts) as store:
        return bool(store.version)


def toolset_of(settings: AgentSettings, progress: Progress) -> Toolset | None:
    if settings.tools is None:
        return None
    toolset = checked_tools(settings.tools, settings.encoding, progress)
    try:
        toolset.choosing(settings.tool_choice or AUTO)
    except ValueError as error:
        raise InputError(f"--tool-choice: {error}") from error
    return toolset


def require_tools(question: Question, default: Toolset | None) -> None:
    """Refuse a question whose own tools are broken, or that expects a call of a tool that it is not offered."""
    toolset = Toolset(question.tools) if question.tools else default
    try:
        for tool in question.tools or ():
            enforceable(tool)
        for call in question.expected_calls or ():
            _ = toolset and toolset.named(call.name)
    except (InputError, ValueError) as error:
        raise InputError(f"question {question.id}: {error}") from error


def with_local_artifacts(settings: AgentSettings, progress: Progress) -> AgentSettings:
    named = {name: getattr(settings, name) for name in (*settings.kinds, "memorilla")}
    found: dict[str, Any] = {name: find_artifact(path, progress) for name, path in named.items() if path}
    return replace(settings, **found)


def open_memory(kind: str, settings: AgentSettings, runtime: Runtime, stack: ExitStack) -> MemorySource:
    """Open and check the memory of one of `settings.kinds`, loading no model. `stack` closes its store."""
    path: Path = getattr(settings, kind)
    if kind == "skills":
        library = open_library(path).require_sound()
        return SkillMemory(library, runtime, skill=settings.skill, as_text=settings.as_text, most=settings.max_skills)
    if kind == "docs":
        retriever = Retriever(stack.enter_context(Collection(path, DOCUMENT_STORE)), runtime)
        module = open_module(read_module(settings.memorilla), retriever) if settings.memorilla else None
        mode = settings.documents.mode or ("hybrid" if module else "rag")
        reply_tokens = settings.decoding.max_new_tokens
        return DocumentMemory(retriever, module, mode, settings.documents, settings.view, reply_tokens=reply_tokens)
    if kind == "facts":
        memory = FactMemory.open(path, settings.recall, settings.view, runtime, stack)
        return replace(memory, is_beside_compiled=settings.has_compiled)
    return GuidelineMemory.open(path, settings.delivery, runtime)


def generator_of(settings: AgentSettings, runtime: Runtime) -> TextGenerator:
    return form_team(runtime, settings.team, settings.decoding.max_new_tokens) if settings.team else runtime.writer


def warn_of_adapter(settings: AgentSettings, memories: Sequence[MemorySource], progress: Progress) -> None:
    if settings.has_compiled and any(isinstance(memory, FactMemory) and memory.answerer.weights for memory in memories):
        cause = f"the adapter of {settings.facts} changes the model that skills and modules were trained on"
        progress(
            Note(f"{cause}; `eval` shows the effect as `no adapter`, and --no-adapter leaves it off", warning=True)
        )
