"""One fact store as an application's memory. The Python API, the HTTP routes and the MCP tools all go through it."""

import json
import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from datetime import date
from pathlib import Path
from typing import Any

from agentmem_compilers.facts.conversations.adding import keep_conversations, store_queued
from agentmem_compilers.facts.conversations.blocks import enclosed
from agentmem_compilers.facts.conversations.writing import Write, WrittenFacts, write_facts
from agentmem_compilers.facts.intake import given_record
from agentmem_compilers.facts.recaller import Recaller
from agentmem_compilers.facts.recollection import Recollection
from agentmem_compilers.facts.route import new_store, route_intake
from agentmem_compilers.facts.settings import RecallSettings, RouteSettings
from agentmem_compilers.guidelines.tokens import estimate_tokens
from agentmem_compilers.models.request import Contribution, shrinkable
from agentmem_compilers.models.retriever import Retriever
from agentmem_compilers.models.runtime import Runtime
from agentmem_compilers.models.settings import require_range
from agentmem_stores.atomic import file_state
from agentmem_stores.collection.database import DATABASE
from agentmem_stores.collection.records import View
from agentmem_stores.errors import InputError
from agentmem_stores.facts.forgetting import Forgotten, forget_facts
from agentmem_stores.facts.incoming import queued_entries
from agentmem_stores.facts.ledger import FactStore, Visibility
from agentmem_stores.facts.reports import Listed, list_memories
from agentmem_stores.sources.conversations import FACT_OR_CONVERSATION, USER
from agentmem_stores.sources.tables import field_name

MAX_RESULTS, MAX_LISTED, MAX_QUERY_CHARACTERS = 1000, 10**9, 1_000_000
_RESERVED = {*FACT_OR_CONVERSATION.main, "mapping", "id", "scope"}
Given = str | Mapping[str, Any] | Sequence[Mapping[str, Any]]
"""A sentence, a list of chat messages, or the record of a fact or of a conversation."""


@dataclass(frozen=True)
class Added:
    """What `add` did. `ids` are the ids of the new turns, or the id of the fact.

    `keys` identify all the turns given, for `Memories.write_facts`. The other fields are those of `route --json`.
    """

    ids: list[str]
    turns: int = 0
    new_turns: int = 0
    left_out: int = 0
    forgotten: int = 0
    replaced: list[dict[str, str]] = field(default_factory=list)
    written: int = 0
    dropped: dict[str, int] = field(default_factory=dict)
    unread: int = 0
    problem: str | None = None
    keys: Sequence[int] = field(default=(), repr=False)

    def with_facts(self, written: WrittenFacts) -> "Added":
        dropped = dict(written.dropped)
        return replace(self, written=written.facts, dropped=dropped, unread=written.unread, problem=written.problem)

    def record(self) -> dict[str, Any]:
        advice = {"advice": "if both hold, add it again with keep_both"} if self.replaced else {}
        return {name: value for name, value in vars(self).items() if name != "keys"} | advice


class Memories:
    """A fact store that any thread may use. The first write creates it, and each call sees others' writes."""

    def __init__(self, path: Path, runtime: Runtime, recall: RecallSettings | None = None) -> None:
        self.path, self.runtime, self.recall = path, runtime, recall or RecallSettings()
        self._lock = threading.RLock()
        self._opened: tuple[int, Recaller] | None = None
        with self._recaller():  # a folder that holds something else is refused at once
            pass

    def close(self) -> None:
        with self._lock:
            if self._opened:
                self._opened[1].store.close()
            self._opened = None

    def add(
        self,
        given: Given,
        scope: str | None = None,
        metadata: Mapping[str, Any] | None = None,
        *,
        keep_both: bool = False,
        **fields: object,
    ) -> Added:
        """Store a fact or a conversation, without calling a language model.

        `fields` are further fields of its record, such as `date` or `valid_until`.
        """
        if taken := [name for name in metadata or () if field_name(str(name)) in _RESERVED]:
            raise InputError(f"add: {taken[0]!r} is a field of the record itself, and cannot be metadata")
        settings = RouteSettings(sources=(), out=self.path, scope=scope, keep_all=True, keep_both=keep_both)
        record = {**(metadata or {}), **{name: v for name, v in fields.items() if v is not None}, **_record_of(given)}
        if "text" in record and "date" in record:
            record.setdefault("valid_from", record.pop("date"))
        try:
            record = json.loads(json.dumps(record, default=_as_json, allow_nan=False))
        except (TypeError, ValueError, RecursionError) as error:
            raise InputError(f"add: messages and metadata must be JSON values: {error}") from error
        intake = given_record(record, "add", settings)
        if intake.facts:
            result = route_intake(intake, settings, self.runtime)
            return Added(result.ids, replaced=result.replaced)
        with self._writable() as store:
            kept = keep_conversations(intake.conversations, store, self.runtime)
        counts = (len(kept.keys) + kept.forgotten, len(kept.new), kept.left_out, kept.forgotten)
        return Added([turn.id for turn in kept.new], *counts, keys=kept.keys)

    def store_queued(self) -> list[int]:
        """Encode and store the conversations that wait in the queue, and return their turns' keys."""
        if not queued_entries(self.path):
            return []
        with self._writable() as store:
            return store_queued(store, self.runtime)

    def write_facts(self, keys: Sequence[int], write: Write, batch_size: int) -> WrittenFacts:
        """Have a model write facts from those of these turns that no model has read yet."""
        with self._writable() as store:
            return write_facts(store, self.runtime, keys, write, batch_size)

    def search(self, query: str, view: View, count: int = 10, as_of: str | None = None) -> list[Recollection]:
        require_range("count", count, 1, MAX_RESULTS)
        query, settings = _query(query), replace(self.recall, as_of=as_of)
        with self._recaller() as recaller:
            if recaller is None:
                return []
            (vector,) = recaller.retriever.embed([query])
            with recaller.store.reading():
                return recaller.search(query, vector, count, _visibility(recaller.store, view, settings))

    def recollect(self, question: str, view: View, settings: RecallSettings | None = None) -> list[Recollection]:
        """Return the facts and exchanges that a prompt would get, the most important first."""
        question, settings = _query(question), settings or self.recall
        with self._recaller() as recaller:
            if recaller is None:
                return []
            (vector,) = recaller.retriever.embed([question])
            with recaller.store.reading():
                return recaller.for_prompt(question, vector, _visibility(recaller.store, view, settings), settings)

    def context(self, given: Given, view: View, budget: int | None = None) -> str:
        """Return text for a prompt, about a question or the last user turn, in at most about `budget` tokens."""
        require_range("budget", budget, 0, 10**9)
        whole = shrinkable(_enclosed, self.recollect(self._question(given), view))
        return (whole.within(budget, estimate_tokens) if whole.within and budget is not None else whole).context

    def listed(self, view: View, limit: int = MAX_LISTED, offset: int = 0) -> list[Listed]:
        require_range("limit", limit, 1, MAX_LISTED)
        require_range("offset", offset, 0, MAX_LISTED)
        with self._recaller() as recaller:
            return list_memories(recaller.store, view, limit, offset) if recaller else []

    def page(self, view: View, limit: int, offset: int) -> dict[str, Any]:
        """Return one page of `listed` as JSON, with the offset of the next page if there is one."""
        require_range("limit", limit, 1, MAX_RESULTS)
        listed = self.listed(view, limit + 1, offset)
        return {"memories": [*map(vars, listed[:limit])], "next_offset": offset + limit if listed[limit:] else None}

    def forget(self, ids: Sequence[str] | None, scope: str | None) -> Forgotten:
        """Erase these ids.

        None erases the whole scope, and an empty list erases nothing. Without a `scope`, only unscoped memories can be
        named.
        """
        if ids is None and not scope:
            raise InputError("give the ids to forget, or a scope")
        if ids is not None and not ids:
            return Forgotten([], [], [])
        forgotten = forget_facts(self.path, ids or (), scope or "")
        with self._recaller() as recaller:
            if recaller:
                recaller.store.drop_cached_vectors(scope or "")
        return forgotten

    def _question(self, given: Given) -> str:
        if isinstance(given, str):
            return given
        intake = given_record(_record_of(given), "context", RouteSettings(sources=(), out=self.path))
        user_texts = [
            turn.text for delivery in intake.conversations for turn in delivery.conversation.turns if turn.role == USER
        ]
        if not user_texts:
            raise InputError("context needs a question, or messages with a user turn")
        return user_texts[-1]

    @contextmanager
    def _recaller(self) -> Iterator[Recaller | None]:
        """Yield the recaller under the lock, or None while there is no store.

        It stays open, with its cached vectors, until the database file is replaced.
        """
        with self._lock:
            state = file_state(self.path / DATABASE)
            if self._opened and (state is None or state[0] != self._opened[0]):
                self.close()
            if state and not self._opened:
                store = FactStore(self.path)
                self._opened = state[0], Recaller(store, Retriever(store, self.runtime))
            yield self._opened[1] if self._opened else None

    def _writable(self) -> FactStore:
        """Open a separate connection for a write, so that no search waits for it."""
        with self._recaller() as recaller:
            return FactStore(self.path) if recaller else new_store(self.path, self.runtime)


def _record_of(given: Given) -> dict[str, Any]:
    if isinstance(given, str):
        return {"text": given}
    if isinstance(given, Mapping):
        return {"messages": [given]} if "role" in given and "text" not in given else dict(given)
    if not isinstance(given, Sequence):
        raise InputError(f"give a sentence or a list of messages, not {type(given).__name__}")
    return {"messages": [turn.model_dump(exclude_none=True) if hasattr(turn, "model_dump") else turn for turn in given]}


def _as_json(value: object) -> str:
    if not isinstance(value, date):
        raise TypeError(f"{type(value).__name__} is none")
    return value.isoformat()


def _query(text: str) -> str:
    if not isinstance(text, str) or not text.strip() or len(text) > MAX_QUERY_CHARACTERS:
        raise InputError(f"the query must be a text of 1 to {MAX_QUERY_CHARACTERS:,} characters")
    return text.strip().encode(errors="replace").decode()


def _visibility(store: FactStore, view: View, settings: RecallSettings) -> Visibility:
    return Visibility(view, settings.moment or store.now(), is_past=bool(settings.as_of))


def _enclosed(found: Sequence[Recollection]) -> Contribution:
    return Contribution(context=enclosed(found))
