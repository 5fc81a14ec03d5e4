"""The stores as tools for another agent, which reads each tool method's docstring as the tool's description."""

import json
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Literal

from agentmem_compilers.documents import KIND as DOCUMENT_STORE
from agentmem_compilers.facts.intake import given_record
from agentmem_compilers.facts.route import route_intake
from agentmem_compilers.facts.settings import RecallSettings, RouteSettings
from agentmem_compilers.guidelines.build import extract_guidelines
from agentmem_compilers.guidelines.delivery.deliverer import Deliverer
from agentmem_compilers.guidelines.settings import Delivery, ExtractSettings
from agentmem_compilers.guidelines.tokens import estimate_tokens
from agentmem_compilers.models.hub import find_artifact
from agentmem_compilers.models.retriever import Retriever
from agentmem_compilers.models.runtime import Runtime
from agentmem_compilers.models.settings import ModelSettings, require_range
from agentmem_compilers.progress import Note, Progress, silent
from agentmem_compilers.romem.memory import SharedMemory, open_memory
from agentmem_compilers.workflows.memories import Memories
from agentmem_stores.atomic import file_state
from agentmem_stores.bank import Entry, require_bank_or_room
from agentmem_stores.collection.database import DATABASE
from agentmem_stores.collection.reading import Collection
from agentmem_stores.collection.records import View
from agentmem_stores.errors import InputError
from agentmem_stores.facts.ledger import FactStore
from agentmem_stores.guidelines.database import GuidelineStore
from agentmem_stores.guidelines.decisions import give_feedback
from agentmem_stores.sources.tables import field_name
from agentmem_stores.sources.text import STDIN

Tool = Callable[..., dict[str, Any]]
MAX_CHARACTERS, MAX_RESULTS = 1_000_000, 100
_TURNS_PER_BATCH = 16


@dataclass(frozen=True, kw_only=True)
class ToolSettings:
    """The owner sets the `view`, and no tool takes it as an argument, so that no prompt can reach another scope.

    With `hold`, guidelines from saved trajectories wait for a review.
    """

    docs: Path | None = None
    facts: Path | None = None
    guidelines: Path | None = None
    romem: Path | None = None
    bank: Path | None = None
    read_only: bool = False
    hold: bool = False
    view: View = field(default_factory=View)
    delivery: Delivery = field(default_factory=Delivery)
    models: ModelSettings = field(default_factory=ModelSettings)

    def __post_init__(self) -> None:
        if bool(self.romem) != bool(self.bank):
            raise InputError("--romem and --bank go together")
        if not (self.docs or self.facts or self.guidelines or self.romem):
            raise InputError("name a store: --docs, --facts, --guidelines, or --romem with --bank")


class Toolbox:
    """Each call sees what other processes have written. Models and the document index stay loaded between calls."""

    def __init__(self, settings: ToolSettings, runtime: Runtime, shared: SharedMemory | None) -> None:
        self._settings, self._runtime, self._shared_memory = settings, runtime, shared
        self._open_documents = runtime.enter_context(ExitStack())
        self._cached_retriever: tuple[object, Retriever] | None = None  # (the database's state, its retriever)

    @property
    def reading(self) -> list[Tool]:
        settings = self._settings
        tools: list[tuple[Path | None, Tool]] = [
            (settings.docs, self.search_documents),
            (settings.facts, self.recall_facts),
        ]
        tools += [(settings.facts, tool) for tool in (self.search_memories, self.get_context, self.list_memories)]
        tools += [(settings.guidelines, self.get_guidelines), (settings.bank, self.romem_read)]
        return [tool for store, tool in tools if store]

    @property
    def writing(self) -> list[Tool]:
        settings = self._settings
        tools: list[tuple[Path | None, Tool]] = [
            (settings.facts, self.remember_fact),
            (settings.bank, self.romem_write),
        ]
        tools += [(settings.guidelines, self.save_trajectory), (settings.guidelines, self.give_feedback)]
        tools += [(settings.facts, self.add_memories)]
        return [tool for store, tool in tools if store and not settings.read_only]

    @property
    def erasing(self) -> list[Tool]:
        return [self.forget_memories] if self._settings.facts and not self._settings.read_only else []

    def search_documents(self, query: str, count: int = 5) -> dict[str, Any]:
        """Find passages of the documents by meaning and by words, best first."""
        require_range("count", count, 1, MAX_RESULTS)
        (hits,) = self._retriever().search([_text(query, "query")], count, self._settings.view)
        return {"hits": [hit.record() for hit in hits]}

    def recall_facts(self, question: str, count: int = 5, as_of: str | None = None) -> dict[str, Any]:
        """Get the remembered facts that bear on a question: those that hold now, or on the date `as_of`.

        Facts that bear on each other come oldest first, so where they differ, the last is the newest.
        """
        require_range("count", count, 1, MAX_RESULTS)
        recall = RecallSettings(count=count, as_of=as_of, turns=0, links=0)
        found = self._memories.recollect(_text(question, "question"), self._settings.view, recall)
        if any(item.is_linked for item in found):
            found.sort(key=lambda item: item.time)
        facts = ((item, item.entry.fact.valid_from) for item in found if item.entry)
        return {"facts": [{"id": f.id, "text": f.text, "valid_from": since, "date": f.date} for f, since in facts]}

    def add_memories(
        self, messages: list[dict[str, Any]], conversation: str | None = None, date: str | None = None
    ) -> dict[str, Any]:
        """Remember a conversation, as chat messages. Turns that are remembered already are not added again.

        Under the same `conversation` name, later turns can be added alone.
        """
        if any(field_name(str(name)) == "scope" for message in messages for name in message):
            raise InputError("a message cannot name a scope here; the server's --scope says whose it is")
        added = self._memories.add(messages, self._settings.view.scope, id=conversation, date=date)
        if self._settings.models.model and added.keys:
            added = added.with_facts(
                self._memories.write_facts(added.keys, self._generator_runtime.write, _TURNS_PER_BATCH)
            )
        return added.record()

    def search_memories(self, query: str, count: int = 5, where: list[str] | None = None) -> dict[str, Any]:
        """Find facts and past exchanges, best first. `where` has conditions such as "date>=2024-05"."""
        require_range("count", count, 1, MAX_RESULTS)
        hits = self._memories.search(query, self._settings.view.filtered(where or ()), count)
        return {"hits": [hit.record() for hit in hits]}

    def get_context(self, question: str, budget: int | None = None) -> dict[str, Any]:
        """Get all that is remembered on a question as one text, in at most `budget` tokens. The newest stands last."""
        return {"text": self._memories.context(question, self._settings.view, budget)}

    def list_memories(self, limit: int = 50, offset: int = 0) -> dict[str, Any]:
        """List the remembered facts and turns, oldest first."""
        return self._memories.page(self._settings.view, limit, offset)

    def forget_memories(self, ids: list[str]) -> dict[str, Any]:
        """Erase facts, turns or whole conversations for good, with all that came from them."""
        return vars(self._memories.forget(ids, self._settings.view.scope))

    def remember_fact(
        self,
        text: str,
        subject: str | None = None,
        relation: str | None = None,
        valid_from: str | None = None,
        valid_until: str | None = None,
        profile: bool | None = None,
        keep_both: bool = False,
    ) -> dict[str, Any]:
        """Store a fact, as one sentence. It replaces an older one with the same `subject` and `relation`.

        It holds from `valid_from` to `valid_until`, both YYYY-MM-DD. With `profile`, it is given for every question. If
        it `replaced` a fact that holds too, call again with `keep_both`.
        """
        settings = RouteSettings(
            sources=(),
            out=self._store("facts"),
            scope=self._settings.view.scope,
            keep_all=True,
            keep_both=keep_both,
            models=self._runtime.settings,
        )
        record: dict[str, Any] = {
            "text": _text(text, "text"),
            "subject": subject,
            "relation": relation,
            "valid_from": valid_from,
        }
        record |= {"valid_until": valid_until} if valid_until else {}
        record |= {} if profile is None else {"profile": profile}
        result = route_intake(given_record(record, "remember_fact", settings), settings, self._runtime)
        return {name: getattr(result, name) for name in ("added", "superseded", "unsure", "stored", "replaced")}

    def get_guidelines(self, task: str, budget: int | None = None) -> dict[str, Any]:
        """Get the lessons of earlier runs for a task, before starting it, in at most `budget` tokens."""
        task, delivery = _text(task, "task"), Delivery(budget=budget).over(self._settings.delivery)
        if not ((path := self._store("guidelines")) / DATABASE).exists():
            return {"text": "", "tokens": 0, "guidelines": [], "dropped": [], "reasons": {}}
        return Deliverer.open(path, self._runtime, estimate_tokens, None).deliver([task], delivery)[0].record()

    def save_trajectory(
        self,
        messages: list[dict[str, Any]],
        outcome: Literal["success", "failure", "unknown"] = "unknown",
        task_id: str | None = None,
    ) -> dict[str, Any]:
        """Save a finished run, as OpenAI or Anthropic chat messages with their tool calls, to learn lessons from it."""
        if self._settings.view.scope:
            raise InputError("guidelines are shared by all scopes, so a server with --scope saves no trajectory")
        record = {"messages": messages, "task_id": task_id, "success": {"success": 1, "failure": 0}.get(outcome)}
        settings = ExtractSettings(logs=[STDIN], out=self._store("guidelines"), no_model=True, hold=self._settings.hold)
        result = extract_guidelines(settings, self._runtime.progress, stdin=json.dumps(record).encode())
        return {name: getattr(result, name) for name in ("new_episodes", "tool_calls", "added", "held", "guidelines")}

    def give_feedback(self, ids: list[str], helpful: bool, run: str | None = None) -> dict[str, Any]:
        """Say whether guidelines from `get_guidelines` helped or did harm. A named `run` votes only once."""
        voted = give_feedback(self._store("guidelines"), ids, helpful=helpful, run=run)
        return {"guidelines": [{"id": rule.id, "helpful": rule.helpful, "harmful": rule.harmful} for rule in voted]}

    def romem_write(self, model: str, observation: str, action: str = "", question: str = "") -> dict[str, Any]:
        """Leave a note for other models: what the model with this id saw, what it did, and what it was finding out."""
        assert self._shared_memory
        _text(question + observation + action, "observation")
        step = Entry(
            model, question.strip(), observation.strip(), action.strip(), scope=self._settings.view.scope or ""
        )
        ((id, entry),) = self._shared_memory.write([step]).items()
        return {"id": id, "text": entry.note, "invented": list(entry.invented)}

    def romem_read(self, model: str, question: str) -> dict[str, Any]:
        """Read the notes that bear on a question, laid out for the model with this id."""
        assert self._shared_memory
        if not (self._store("bank") / DATABASE).exists():
            return {"text": "", "layout": "raw", "entries": [], "total": 0, "invented": []}
        recalled = self._shared_memory.read(model, _text(question, "question"), self._settings.view)
        return asdict(recalled) | {"entries": list(recalled.entries), "invented": list(recalled.invented)}

    @cached_property
    def _memories(self) -> Memories:
        memories = self._runtime.enter_context(closing(Memories(self._store("facts"), self._runtime)))
        memories.store_queued()
        return memories

    @cached_property
    def _generator_runtime(self) -> Runtime:
        return self._runtime.enter_context(
            Runtime(replace(self._settings.models, shares_gpu=True), self._runtime.progress)
        )

    def _retriever(self) -> Retriever:
        state = file_state((path := self._store("docs")) / DATABASE)
        if not self._cached_retriever or self._cached_retriever[0] != state:
            self._cached_retriever = None
            self._open_documents.close()
            store = self._open_documents.enter_context(Collection(path, DOCUMENT_STORE))
            self._cached_retriever = state, Retriever(store, self._runtime)
        return self._cached_retriever[1]

    def _store(self, name: str) -> Path:
        path: Path = getattr(self._settings, name)
        return path


@contextmanager
def open_toolbox(settings: ToolSettings, progress: Progress = silent) -> Iterator[Toolbox]:
    """Check the stores. A store that tools write to is made on the first write, and models load on first use."""
    settings = replace(settings, docs=settings.docs and find_artifact(settings.docs, progress))
    with ExitStack() as stack:
        if settings.docs:
            Collection(settings.docs, DOCUMENT_STORE).close()
        for path, kind in ((settings.facts, FactStore), (settings.guidelines, GuidelineStore)):
            if path and (settings.read_only or (path / DATABASE).exists()):
                with kind(path):
                    pass
            elif path:
                progress(Note(f"{path} is new, and will be made by the first write"))
        shared = None
        if settings.romem and settings.bank:
            require_bank_or_room(settings.bank)
            operators = find_artifact(settings.romem, progress)
            shared = stack.enter_context(open_memory(operators, settings.bank, (), settings.models, progress))
        runtime = stack.enter_context(Runtime(replace(settings.models, text_only=True), progress))
        yield Toolbox(settings, runtime, shared)


def _text(text: str, name: str) -> str:
    if not text.strip() or len(text) > MAX_CHARACTERS:
        raise InputError(f"{name} must have from 1 to {MAX_CHARACTERS:,} characters")
    return text.strip()
