"""Memories for a process that runs for days: models load once, and an artifact that was rebuilt is opened again."""

from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from functools import cached_property
from pathlib import Path

from agentmem_compilers.agent.agent import Agent
from agentmem_compilers.agent.setup import AgentSetup
from agentmem_compilers.facts.source import FactMemory
from agentmem_compilers.models.generator import TextGenerator
from agentmem_compilers.models.request import MemorySource, Request
from agentmem_compilers.models.runtime import Runtime
from agentmem_compilers.progress import Note, Progress, silent
from agentmem_compilers.skill.source import SkillMemory
from agentmem_stores.atomic import file_state
from agentmem_stores.collection.database import DATABASE
from agentmem_stores.errors import AgentmemError, InputError
from agentmem_stores.facts.ledger import FactStore
from agentmem_stores.sources.questions import Question

_State = dict[Path, object]


class LiveMemories:
    """Use it only from the thread that opened it, as SQLite requires.

    If a changed artifact cannot be opened, its previous version stays in use, and `problems` says why.
    """

    def __init__(self, setup: AgentSetup, runtime: Runtime) -> None:
        self.setup, self.runtime = setup, runtime
        self.problems: dict[str, str] = {}
        self.budget = setup.budget(runtime)
        self._facts_seen: tuple[object, object] = None, None
        self._states = {kind: self._state(kind) for kind in setup.usages}
        self._stacks = {kind: ExitStack() for kind in setup.usages}
        self._memories: dict[str, MemorySource] = {}

    def load(self) -> None:
        """Every artifact is checked before a model loads."""
        self._memories = {
            kind: self.setup.open_memory(kind, self.runtime, stack) for kind, stack in self._stacks.items()
        }
        for memory in self._memories.values():
            memory.prepare(None)
        self.setup.warn_of_adapter([*self._memories.values()], self.runtime.progress)
        if not self.setup.models.text_only:
            _ = self.writer

    @cached_property
    def writer(self) -> TextGenerator:
        return self.setup.generator(self.runtime)

    def close(self) -> None:
        for stack in self._stacks.values():
            stack.close()

    def memories(self) -> list[MemorySource]:
        for kind, before in self._states.items():
            if (now := self._state(kind)) != before:
                self._states[kind] = now
                self._reopen(kind)
        return [*self._memories.values()]

    def would_swap_adapter(self) -> bool:
        """Whether the next question may take an adapter off the model, which running replies still need."""
        facts = self._memories.get("facts")
        if not (isinstance(facts, FactMemory) and facts.answerer.adapter):
            return False
        return self._state("facts") != self._states["facts"] or facts.store.state != facts.answerer.state

    def require_room(self, question: Question) -> None:
        """Refuse a question too long for the model's context, before any memory reads it. Any thread may call this."""
        decoder, skills = self.runtime.decoder, self._memories.get("skills")
        request, context = Request.of(question.messages, ""), decoder.context
        calls = [str(call) for turn in request.turns for call in turn.tool_calls]
        text = "\n".join([*(turn.content for turn in request.turns), *calls])
        compiled = skills.longest_prompt if isinstance(skills, SkillMemory) else 0
        if decoder.chat.exceeds(text, context) or decoder.chat.exceeds(request.system[compiled:], context):
            raise InputError(f"the prompt is too long: the context of {decoder.identity.name} holds {context:,} tokens")

    def agent(self) -> Agent:
        setup, choice = self.setup, self.setup.options.tool_choice
        return Agent(self.writer, self.memories(), setup.system, setup.decoding, self.budget, setup.toolset, choice)

    def _reopen(self, kind: str) -> None:
        path, old = self.setup.usages[kind].path, self._memories[kind]
        with ExitStack() as stack:
            try:
                new = self.setup.open_memory(kind, self.runtime, stack)
                if isinstance(old, FactMemory) and isinstance(new, FactMemory):
                    old.answerer.release()  # a model holds one adapter at a time
                    stack.callback(new.answerer.release)
                new.prepare(None)
            except (AgentmemError, OSError) as error:
                self.problems = self.problems | {kind: str(error)}
                self.runtime.progress(Note(f"{path} has changed, but the earlier one stays in use: {error}", True))
                return
            self._stacks[kind].close()
            self._stacks[kind], self._memories[kind] = stack.pop_all(), new
        self.problems = {other: problem for other, problem in self.problems.items() if other != kind}
        self.runtime.progress(Note(f"{path} has changed, and was opened again"))
        self.setup.warn_of_adapter([new], self.runtime.progress)

    def _state(self, kind: str) -> _State:
        usage = self.setup.usages[kind]
        if kind == "facts" and (identity := self._facts_identity(usage.path)):
            return {usage.path: identity}
        return {file: state for file in usage.watched_files() if (state := file_state(file))}

    def _facts_identity(self, path: Path) -> object:
        """What must change for a fact store to be reopened: its file, its id, its version or its model.

        An open store sees new facts and turns by itself.
        """
        if (state := file_state(path / DATABASE)) != self._facts_seen[0]:
            self._facts_seen = state, None
            with suppress(AgentmemError, OSError), FactStore(path) as store:
                self._facts_seen = state, (state and state[0], store.database.setting("id", str), store.state)
        return self._facts_seen[1]


@contextmanager
def open_live(setup: AgentSetup, progress: Progress = silent) -> Iterator[LiveMemories]:
    if not setup.models.text_only:
        setup = setup.on_engine(setup.models.base_url) or setup
    with Runtime(setup.models, progress) as runtime, closing(LiveMemories(setup, runtime)) as live:
        live.load()
        yield live
