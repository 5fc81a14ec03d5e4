"""From options to an agent: finding its artifacts, checking them, and only then loading its models."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from agentmem_compilers.agent.agent import Agent, Budget
from agentmem_compilers.agent.options import AgentOptions
from agentmem_compilers.facts.source import FactMemory
from agentmem_compilers.jobs.usage import Surroundings, Usage
from agentmem_compilers.models.generator import Decoding, TextGenerator
from agentmem_compilers.models.hub import find_artifact
from agentmem_compilers.models.llm.calling.lark import checked_tools, enforceable
from agentmem_compilers.models.request import MemorySource
from agentmem_compilers.models.runtime import Runtime
from agentmem_compilers.models.settings import ModelSettings
from agentmem_compilers.progress import Note, Progress, silent
from agentmem_compilers.team.forming import form_team
from agentmem_compilers.team.settings import TeamSettings
from agentmem_stores.collection.records import View
from agentmem_stores.errors import InputError
from agentmem_stores.sources.questions import Question
from agentmem_stores.sources.text import read_text
from agentmem_stores.tools.definitions import AUTO, Toolset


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

    def open_memory(self, kind: str, runtime: Runtime, stack: ExitStack) -> MemorySource:
        surroundings = Surroundings(runtime, self.view, self.decoding.max_new_tokens, self.has_compiled)
        return self.usages[kind].open(surroundings, stack)

    def budget(self, runtime: Runtime) -> Budget:
        return Budget.of(runtime, self.options.context_budget, self.decoding.max_new_tokens)

    def generator(self, runtime: Runtime) -> TextGenerator:
        return form_team(runtime, self.team, self.decoding.max_new_tokens) if self.team else runtime.writer

    def warn_of_adapter(self, memories: Sequence[MemorySource], progress: Progress) -> None:
        has_adapter = any(isinstance(memory, FactMemory) and memory.answerer.weights for memory in memories)
        if self.has_compiled and has_adapter:
            cause = f"the adapter of {self.options.facts} changes the model that skills and modules were trained on"
            advice = "`eval` shows the effect as `no adapter`, and --no-adapter leaves it off"
            progress(Note(f"{cause}; {advice}", warning=True))


@contextmanager
def open_agent(
    options: AgentOptions, progress: Progress = silent, questions: Sequence[Question] | None = None
) -> Iterator[Agent]:
    """Check the artifacts, then load the models.

    If the `questions` are known in advance, they are checked first too, and only what they need is loaded.
    """
    setup = AgentSetup.of(options, progress)
    setup = setup.on_engine(options.base_url) or setup
    for question in questions or ():
        require_tools(question, setup.toolset)
    with Runtime(setup.models, progress) as runtime:
        memories = [setup.open_memory(kind, runtime, runtime) for kind in setup.usages]
        for memory in memories:
            memory.prepare(questions)
        setup.warn_of_adapter(memories, progress)
        budget = setup.budget(runtime)
        writer = setup.generator(runtime)
        model = setup.models.model or (runtime.files("model").location if runtime.has_need("model") else "")
        yield Agent(writer, memories, setup.system, setup.decoding, budget, setup.toolset, options.tool_choice, model)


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
