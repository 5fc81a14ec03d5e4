"""From options to an agent: finding its artifacts, checking them, loading its models, and following rebuilds."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

from agentmem_compilers.agent.agent import Agent, Budget
from agentmem_compilers.agent.options import AgentOptions
from agentmem_compilers.facts.source import FactMemory
from agentmem_compilers.jobs.usage import Surroundings, Usage
from agentmem_compilers.models.generator import Decoding, TextGenerator
from agentmem_compilers.models.hub import find_artifact
from agentmem_compilers.models.llm.calling.lark import checked_tools, enforceable
from agentmem_compilers.models.request import MemorySource, Request
from agentmem_compilers.models.runtime import Runtime
from agentmem_compilers.models.settings import ModelSettings
from agentmem_compilers.progress import Note, Progress, silent
from agentmem_compilers.skill.source import SkillMemory
from agentmem_compilers.team.forming import form_team
from agentmem_compilers.team.settings import TeamSettings
from agentmem_stores.collection.records import View
from agentmem_stores.errors import AgentmemError, InputError
from agentmem_stores.reopening import Reopening
from agentmem_stores.sources.questions import Question
from agentmem_stores.sources.text import read_text
from agentmem_stores.sources.tools.definitions import AUTO, Toolset


@dataclass(frozen=True, kw_only=True)
class AgentSetup:
    """An agent's options, once its artifacts are on this machine and the files that the options name are read."""

    options: AgentOptions
    usages: dict[str, Usage]
    models: ModelSettings
    view: View
    decoding: Decoding
    system: str
    team: TeamSettings | None
    toolset: Toolset | None

    def __post_init__(self) -> None:
        if self.models.text_only and (self.options.memorilla or self.team):
            raise InputError(f"{'--team' if self.team else '--memorilla'} needs a local model, and gives no text alone")
        if (self.models.base_url or self.models.engine) and self.team and self.team.kind == "latent":
            raise InputError("--team latent needs a local model; drop --base-url or use --team text")

    @classmethod
    def of(cls, options: AgentOptions, progress: Progress = silent) -> "AgentSetup":
        if options.tool_choice and not (options.tools or options.skills):
            raise InputError("--tool-choice needs --tools, or --skills with a skill that has tools")
        if options.tools and options.team:
            raise InputError("a team cannot call tools; drop --team or --tools")
        options = _with_local_artifacts(options, progress)
        system_file = options.system_file
        return cls(
            options=options,
            usages=options.usages(),
            models=options.models,
            view=options.view,
            decoding=options.decoding,
            system=options.system if system_file is None else read_text(Path(system_file), options.encoding).strip(),
            team=options.team_settings(options.encoding),
            toolset=_toolset_of(options, progress),
        )

    @property
    def has_compiled(self) -> bool:
        return any(usage.is_compiled for usage in self.usages.values())

    def on_engine(self, url: str | None) -> "AgentSetup | None":
        """The setup for a vLLM server that has our plugin. None if the server is to be sent only text."""
        usages, mismatch = self.usages.values(), self.models.allow_model_mismatch
        if not url or not any(usage.needs_engine(allow_model_mismatch=mismatch) for usage in usages):
            return None
        from agentmem_compilers.models.remote.endpoint import on_engine, shake_hands

        if engine := shake_hands(url):
            return replace(self, models=on_engine(self.models, engine))
        for usage in usages:
            usage.require_text()
        return None


class LiveMemories:
    """An agent's open memories. Models load once, and an artifact that was rebuilt is opened again when next used.

    If a changed artifact cannot be opened, its previous version stays in use, and `problems` says why.
    Use this only from the thread that opened it, as SQLite requires.
    """

    def __init__(self, setup: AgentSetup, runtime: Runtime) -> None:
        self.setup, self.runtime = setup, runtime
        self.problems: dict[str, str] = {}
        self.budget = Budget.of(runtime, setup.options.context_budget, setup.decoding.max_new_tokens)
        self._is_loaded = False
        self._memories = {
            kind: Reopening(usage.watcher(), partial(self._open, kind)) for kind, usage in setup.usages.items()
        }

    def load(self, questions: Sequence[Question] | None) -> None:
        """Every artifact is checked before a model loads."""
        memories = [memory.reopen() for memory in self._memories.values()]
        for memory in memories:
            memory.prepare(questions)
        self._is_loaded = True
        self._warn_of_adapter(memories)
        if not self.setup.models.text_only:
            _ = self.writer

    def close(self) -> None:
        for memory in self._memories.values():
            memory.close()

    @cached_property
    def writer(self) -> TextGenerator:
        setup = self.setup
        return form_team(self.runtime, setup.team, setup.decoding.max_new_tokens) if setup.team else self.runtime.writer

    @property
    def memories(self) -> list[MemorySource]:
        return [memory.opened for memory in self._memories.values()]

    def agent(self) -> Agent:
        """An agent on the memories as they were at the last `refresh`."""
        setup = self.setup
        return Agent(
            writer=self.writer,
            memories=self.memories,
            system=setup.system,
            decoding=setup.decoding,
            budget=self.budget,
            toolset=setup.toolset,
            tool_choice=setup.options.tool_choice,
            fallback=self._fallback,
        )

    @cached_property
    def _fallback(self) -> TextGenerator | None:
        options = self.setup.options
        if not (options.fallback_url and options.fallback_model):
            return None
        from agentmem_compilers.models.remote.endpoint import Endpoint

        return Endpoint(options.fallback_url, options.fallback_model, self.runtime.progress, options.fallback_key_name)

    def refresh(self) -> None:
        """Open again each artifact that has changed."""
        for kind, memory in self._memories.items():
            if not memory.has_changed():
                continue
            path = self.setup.usages[kind].path
            try:
                new = memory.reopen()
            except (AgentmemError, OSError) as error:
                self.problems = self.problems | {kind: str(error)}  # a new dict, since other threads read it
                self.runtime.progress(Note(f"{path} has changed, but the earlier one stays in use: {error}", True))
            else:
                self.problems = {other: problem for other, problem in self.problems.items() if other != kind}
                self.runtime.progress(Note(f"{path} has changed, and was opened again"))
                self._warn_of_adapter([new])

    def would_swap_adapter(self) -> bool:
        """Whether the next question may take an adapter off the model, which running replies still need."""
        facts = self._opened("facts")
        if not (isinstance(facts, FactMemory) and facts.answerer.adapter):
            return False
        return self._memories["facts"].has_changed() or facts.store.state != facts.answerer.state

    def require_room(self, question: Question) -> None:
        """Refuse a question too long for the model's context, before any memory reads it. Any thread may call this."""
        decoder, skills = self.runtime.decoder, self._opened("skills")
        request, context = Request.of(question.messages, ""), decoder.context
        calls = [str(call) for turn in request.turns for call in turn.tool_calls]
        text = "\n".join([*(turn.content for turn in request.turns), *calls])
        compiled = skills.longest_prompt if isinstance(skills, SkillMemory) else 0
        if decoder.chat.exceeds(text, context) or decoder.chat.exceeds(request.system[compiled:], context):
            raise InputError(f"the prompt is too long: the context of {decoder.identity.name} holds {context:,} tokens")

    def _opened(self, kind: str) -> MemorySource | None:
        return self._memories[kind].opened if kind in self._memories else None

    def _open(self, kind: str, stack: ExitStack) -> MemorySource:
        """A later version is also prepared here, so that it replaces the earlier one only if that succeeds."""
        setup = self.setup
        reply_tokens, budget = setup.decoding.max_new_tokens, setup.options.context_budget
        surroundings = Surroundings(self.runtime, setup.view, reply_tokens, setup.has_compiled, budget)
        new = setup.usages[kind].open(surroundings, stack)
        if self._is_loaded:
            if isinstance(old := self._opened(kind), FactMemory) and isinstance(new, FactMemory):
                old.answerer.release()  # a model holds one adapter at a time
                stack.callback(new.answerer.release)
            new.prepare(None)
        return new

    def _warn_of_adapter(self, memories: Sequence[MemorySource]) -> None:
        has_adapter = any(isinstance(memory, FactMemory) and memory.answerer.weights for memory in memories)
        if self.setup.has_compiled and has_adapter:
            facts = self.setup.options.facts
            cause = f"the adapter of {facts} changes the model that skills and modules were trained on"
            advice = "`eval` shows the effect as `no adapter`, and --no-adapter leaves it off"
            self.runtime.progress(Note(f"{cause}; {advice}", warning=True))


@contextmanager
def open_live(
    setup: AgentSetup, progress: Progress = silent, questions: Sequence[Question] | None = None
) -> Iterator[LiveMemories]:
    """Check the artifacts, then load the models.

    If the `questions` are known in advance, they are checked first too, and only what they need is loaded.
    """
    if not setup.models.text_only:
        setup = setup.on_engine(setup.models.base_url) or setup
    for question in questions or ():
        _require_tools(question, setup.toolset)
    with Runtime(setup.models, progress) as runtime, closing(LiveMemories(setup, runtime)) as live:
        live.load(questions)
        yield live


@contextmanager
def open_agent(
    options: AgentOptions, progress: Progress = silent, questions: Sequence[Question] | None = None
) -> Iterator[Agent]:
    """Like `open_live`, for a job that keeps the artifacts as they were when it began."""
    with open_live(AgentSetup.of(options, progress), progress, questions) as live:
        runtime = live.runtime
        name = runtime.settings.model or (runtime.files("model").location if runtime.has_need("model") else "")
        yield replace(live.agent(), model_name=name)


def _require_tools(question: Question, default: Toolset | None) -> None:
    """Refuse a question whose own tools are broken, or that expects a call of a tool that it is not offered."""
    toolset = Toolset(question.tools) if question.tools else default
    try:
        for tool in question.tools or ():
            enforceable(tool)
        for call in question.expected_calls or ():
            _ = toolset and toolset.named(call.name)
    except (InputError, ValueError) as error:
        raise InputError(f"question {question.id}: {error}") from error


def _toolset_of(options: AgentOptions, progress: Progress) -> Toolset | None:
    if options.tools is None:
        return None
    toolset = checked_tools(Path(options.tools), options.encoding, progress)
    try:
        toolset.choosing(options.tool_choice or AUTO)
    except ValueError as error:
        raise InputError(f"--tool-choice: {error}") from error
    return toolset


def _with_local_artifacts(options: AgentOptions, progress: Progress) -> AgentOptions:
    named = {name: getattr(options, name) for usage in options.usages().values() for name in usage.artifacts}
    found: dict[str, Any] = {name: find_artifact(Path(path), progress) for name, path in named.items() if path}
    return replace(options, **found)
