"""`agentmem.Memory`: hand over messages, and get back what is true now. Servers and MCP tools use it too."""

from __future__ import annotations

import builtins
import datetime
import json
from collections.abc import Collection, Iterable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from os import PathLike
from pathlib import Path
from typing import Any, Self
from uuid import UUID

from agentmem_compilers.facts.conversations.extraction import Write
from agentmem_compilers.facts.conversations.keeping import keep_conversations
from agentmem_compilers.facts.folder import FactFolder
from agentmem_compilers.facts.recall.hits import Recollection, as_text
from agentmem_compilers.facts.recall.prompting import Asking, for_prompt
from agentmem_compilers.facts.routing.build import add_facts
from agentmem_compilers.facts.routing.intake import given_record
from agentmem_compilers.facts.updating import update_memory
from agentmem_compilers.facts.usage import FactUsage
from agentmem_compilers.jobs.flags import valid_scope, valid_text
from agentmem_compilers.jobs.keywords import naming_keywords, warning_of
from agentmem_compilers.jobs.options import ViewOptions
from agentmem_compilers.models.request import Contribution, enclosed, shrinkable
from agentmem_compilers.models.runtime import Runtime
from agentmem_compilers.models.settings import ModelSettings, require_range
from agentmem_compilers.models.tokens import estimate_tokens
from agentmem_compilers.progress import Note, Progress, silent
from agentmem_stores.collection.records import View
from agentmem_stores.errors import InputError
from agentmem_stores.facts.forgetting import Forgotten, forget_facts
from agentmem_stores.facts.reports import Listed, all_about, list_memories, memory_named
from agentmem_stores.sources.conversations import FACT_OR_CONVERSATION, USER
from agentmem_stores.sources.tables import field_name

Given = str | Mapping[str, Any] | Sequence[Any]
"""A sentence, a list of chat messages as dicts or a library's objects, or the record of a fact or of a conversation."""
Where = Mapping[str, Any] | Sequence[str] | str | None
Scope = str | int | UUID | None

_MAX_RESULTS = 1000
_MAX_LISTED = 10**9
_MAX_QUERY_CHARACTERS = 1_000_000
_TURNS_A_BATCH = 16
_RECORD_FIELDS = {*FACT_OR_CONVERSATION.main, "id", "scope"}
_KEYWORDS = {"model", "base_url", "encoder", "device", "dtype", "scope", "where", "as_of", "keep_both"}


@dataclass(frozen=True)
class Added:
    """What `add` did. `ids` are the ids of the new turns, or the id of the fact.

    `keys` identify all the turns given, for a model that writes facts later. The other fields are those of
    `route --json`.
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

    def record(self) -> dict[str, Any]:
        advice = {"advice": "if both hold, add it again with keep_both"} if self.replaced else {}
        return {name: value for name, value in vars(self).items() if name != "keys"} | advice


class Memory:
    """A folder of conversations and facts, which `ask --facts`, `serve` and `mcp` read too. Any thread may use it.

    Args:
        path: The store. The first `add` makes it.
        model: A language model that also writes short facts from what users say. With none, turns alone are kept.
        base_url: An OpenAI-compatible server that has `model`.
        encoder: The sentence encoder of a new store.
        device: auto, cuda, cuda:N, mps or cpu.
        dtype: auto, fp32, bf16, fp16, or int8 for the language model.
        int8: Run the encoder in 8 bits on a CPU, which is quicker.

    Example:
        with agentmem.Memory("memories") as memory:
            memory.add([{"role": "user", "content": "My dog is called Biscuit."}], scope="ana")
            print(memory.search("What is my dog called?", scope="ana")[0].text)
    """

    _keywords: Collection[str] = _KEYWORDS  # a message names these as keywords, and not as flags
    _widest_view = View()

    @naming_keywords(_KEYWORDS)
    def __init__(
        self,
        path: str | PathLike[str],
        *,
        model: str | PathLike[str] | None = None,
        base_url: str | None = None,
        encoder: str | PathLike[str] | None = None,
        device: str = "auto",
        dtype: str = "auto",
        int8: bool = False,
    ) -> None:
        model, encoder = (str(name) if name else None for name in (model, encoder))
        writing = ModelSettings(
            model=model, encoder=encoder, base_url=base_url, device=device, dtype=dtype, shares_gpu=True
        )
        finding = replace(writing, model=None, base_url=None, dtype="auto", int8_encoder=int8)
        self._warn: Progress = warning_of(_KEYWORDS)
        self._stack = ExitStack()
        self._write: Write | None = self._stack.enter_context(Runtime(writing, self._warn)).write if model else None
        self._folder = FactFolder(Path(path), self._stack.enter_context(Runtime(finding, self._warn)))
        self._stack.callback(self._folder.close)
        self._folder.store_queued()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Close the store, and give back a GPU's memory."""
        self._stack.close()

    def add(
        self,
        messages: Given,
        scope: Scope = None,
        *,
        id: str | None = None,
        date: object = None,
        metadata: Mapping[str, Any] | None = None,
        valid_until: object = None,
        profile: bool | None = None,
        keep_both: bool = False,
    ) -> Added:
        """Remember a conversation, or a sentence as a fact. What is there already is not added again.

        It is on disk when this returns, and a model that fails loses no turn.

        Args:
            messages: Chat messages, also LangChain's or the Agents SDK's, a sentence, or a record of `agentmem route`.
            scope: Whose it is. Default: the record's `scope`, `user_id` or `user`. A fact with none is shared.
            id: A name for the conversation, under which later turns can be added alone, or for the fact.
            date: When it was said. Default: now.
            metadata: Fields that hits carry, and that `where` can test.
            valid_until: The last day on which the fact holds.
            profile: Whether the fact is shown for every question. Default: if it is an allergy or the like.
            keep_both: The fact supersedes none, and brings back any that it had superseded.
        """
        with naming_keywords(self._keywords):
            folder, owner = self._folder, self._view(scope).scope
            fields = {"id": id, "date": date, "valid_until": valid_until, "profile": profile}
            intake = given_record(_whole_record(messages, metadata or {}, fields), "add", owner)
            if intake.facts:
                routed = add_facts(intake, folder.path, folder.runtime, keep_both=keep_both)
                return Added(routed.ids, replaced=routed.replaced)
            with folder.writable() as store:
                kept = keep_conversations(intake.conversations, store, folder.runtime)
            added = Added(
                ids=[turn.id for turn in kept.new],
                turns=len(kept.keys) + kept.forgotten,
                new_turns=len(kept.new),
                left_out=kept.left_out,
                forgotten=kept.forgotten,
                keys=kept.keys,
            )
            return self._with_facts(added, self._write) if self._write and added.keys else added

    def search(
        self, query: str, scope: Scope = None, *, count: int = 10, where: Where = None, as_of: object = None
    ) -> builtins.list[Recollection]:
        """The facts and exchanges that match best, each with its `id`, `text`, `score` and `metadata`.

        Args:
            query: A question, or any words.
            scope: Whose memories to search, besides the shared facts.
            count: The most hits.
            where: Fields and their values, or conditions such as "date>=2024-05".
            as_of: Search what held, and what had been said, on that date.
        """
        with naming_keywords(self._keywords):
            view = self._view(scope, where)
            require_range("count", count, 1, _MAX_RESULTS)
            query, usage = _query(query), FactUsage(facts=self._folder.path, as_of=str(as_of) if as_of else None)
            with self._folder.retriever() as retriever:
                if retriever is None:
                    return []
                (vector,) = retriever.embed([query])
                with retriever.store.reading():
                    return retriever.best_hits(query, vector, count, retriever.visibility(view, usage))

    def context(self, messages: Given, scope: Scope = None, *, budget: int | None = None) -> str:
        """Text for a prompt, which is empty if nothing bears on the question. `add` does not learn it again.

        Args:
            messages: Chat messages, whose last user turn is the question, or the question itself. None is repeated.
            scope: Whose memories to give, besides the shared facts.
            budget: The most tokens, by an estimate on the high side. Past exchanges fill it, or else 800.
        """
        with naming_keywords(self._keywords):
            view = self._view(scope)
            require_range("budget", budget, 0, 10**9)
            found = self._for_prompt(replace(_asking(messages), budget=budget), view, FactUsage())
            whole = shrinkable(lambda kept: Contribution(context=enclosed(as_text(kept))), found)
            return (whole.within(budget, estimate_tokens) if whole.within and budget is not None else whole).context

    def list(
        self, scope: Scope = None, *, where: Where = None, limit: int = _MAX_LISTED, offset: int = 0
    ) -> builtins.list[Listed]:
        """Every turn, and every fact that has not ended, in order of arrival. See `search` for the arguments."""
        with naming_keywords(self._keywords):
            view = self._view(scope, where)
            require_range("limit", limit, 1, _MAX_LISTED)
            require_range("offset", offset, 0, _MAX_LISTED)
            with self._folder.retriever() as retriever:
                return list_memories(retriever.store, view, limit, offset) if retriever else []

    def get(self, id: str, scope: Scope = None) -> Listed | None:
        """The turn or the fact that `list` gives under this id, or None."""
        with naming_keywords(self._keywords), self._folder.retriever() as retriever:
            view = self._view(scope)
            return memory_named(retriever.store, view, valid_text(id, "the id")) if retriever else None

    def update(self, id: str, text: str, scope: Scope = None) -> Listed | None:
        """Give one of the scope's own facts or turns new words, and return it. If there is none, return None.

        The old words stay in `export`, and are no longer found. Neither are the replies to an edited turn.
        """
        with naming_keywords(self._keywords):
            id, text, owner = valid_text(id, "the id"), valid_text(text, "the text"), self._view(scope).scope
            if not self.get(id, scope):
                return None
            with self._folder.writable() as store:
                is_owned = update_memory(store, self._folder.runtime, id, owner or "", text)
            return self.get(id, scope) if is_owned else None

    def export(self, scope: Scope) -> dict[str, Any]:
        """All that is held of one scope, as JSON values: every version of its `facts`, `turns`, and `queued` chats."""
        with naming_keywords(self._keywords), self._folder.retriever() as retriever:
            if not (owner := self._view(scope).scope):
                raise InputError("name the scope to export")
            return all_about(retriever.store if retriever else None, self._folder.path, owner)

    def forget(self, ids: str | Iterable[str] | None = None, scope: Scope = None) -> Forgotten:
        """Erase facts, turns or conversations, with all that came from them. With no `ids`, erase the whole `scope`."""
        with naming_keywords(self._keywords):
            # The empty scope is that of the memories with no owner, so an id alone never reaches a user's.
            owner = self._view(None if scope == "" else scope).scope or ""
            named = [ids] if isinstance(ids, str) else [] if ids is None else [*ids]
            if ids is None and not owner:
                raise InputError("give the ids to forget, or a scope")
            if ids is not None and not named:  # an empty list must not erase the whole scope
                return Forgotten([], [], [])
            forgotten = forget_facts(self._folder.path, named, owner)
            with self._folder.retriever() as retriever:
                if retriever:
                    retriever.store.drop_cached_vectors(owner)
            return forgotten

    def _view(self, scope: Scope, where: Where = None) -> View:
        view = self._widest_view.narrowed(valid_scope(scope))
        filters = ViewOptions(where=where).view
        return replace(view, where=view.where + filters.where, ranges=view.ranges + filters.ranges)

    def _with_facts(self, added: Added, write: Write) -> Added:
        written = self._folder.write_facts(added.keys, write, _TURNS_A_BATCH)
        if written.problem:
            text = f"the turns are kept, but no facts were written from {written.unread}: {written.problem}"
            self._warn(Note(text, warning=True))
        return replace(
            added, written=written.facts, dropped=dict(written.dropped), unread=written.unread, problem=written.problem
        )

    def _for_prompt(self, asking: Asking, view: View, usage: FactUsage) -> builtins.list[Recollection]:
        asking = replace(asking, text=_query(asking.text))
        with self._folder.retriever() as retriever:
            if retriever is None:
                return []
            (vector,) = retriever.embed([asking.text])
            with retriever.store.reading():
                return for_prompt(retriever, asking, vector, retriever.visibility(view, usage), usage)


class ServedMemory(Memory):
    """A `Memory` in a server, which owns its folder and its models. A call can narrow `view`, but never widen it."""

    _keywords = ()  # a command started the server, so messages name its flags

    def __init__(self, folder: FactFolder, view: View, write: Write | None = None) -> None:
        self._folder, self._widest_view, self._write = folder, view, write
        self._warn, self._stack = silent, ExitStack()  # the reply itself has any problem

    def recall(self, question: str, usage: FactUsage) -> list[Recollection]:
        """Return the facts and exchanges that a prompt would get, the most important first."""
        return self._for_prompt(Asking(question), self._widest_view, usage)

    def page(self, scope: Scope = None, *, where: Where = None, limit: int, offset: int) -> dict[str, Any]:
        """Return one page of `list` as JSON, with the offset of the next page if there is one."""
        require_range("limit", limit, 1, _MAX_RESULTS)
        listed = self.list(scope, where=where, limit=limit + 1, offset=offset)
        return {"memories": [*map(vars, listed[:limit])], "next_offset": offset + limit if listed[limit:] else None}


def _whole_record(given: Given, metadata: Mapping[str, Any], fields: Mapping[str, object]) -> dict[str, Any]:
    """Return the record that a line of a file would have, with the caller's metadata and further fields in it."""
    if taken := [name for name in metadata if field_name(str(name)) in _RECORD_FIELDS]:
        raise InputError(f"add: {taken[0]!r} is a field of the record itself, and cannot be metadata")
    record = {**metadata, **{name: value for name, value in fields.items() if value is not None}, **_record_of(given)}
    if "text" in record and "date" in record:
        record.setdefault("valid_from", record.pop("date"))
    try:
        return dict(json.loads(json.dumps(record, default=_date_as_json, allow_nan=False)))
    except (TypeError, ValueError, RecursionError) as error:
        raise InputError(f"add: messages and metadata must be JSON values: {error}") from error


def _record_of(given: Given) -> dict[str, Any]:
    if isinstance(given, str):
        return {"text": given}
    if isinstance(given, Mapping):
        return {"messages": [given]} if "role" in given and "text" not in given else dict(given)
    if not isinstance(given, Sequence):
        raise InputError(f"give a sentence or a list of messages, not {type(given).__name__}")
    return {"messages": [turn.model_dump(exclude_none=True) if hasattr(turn, "model_dump") else turn for turn in given]}


def _date_as_json(value: object) -> str:
    if not isinstance(value, datetime.date):
        raise TypeError(f"{type(value).__name__} is none")
    return value.isoformat()


def _asking(given: Given) -> Asking:
    if isinstance(given, str):
        return Asking(given)
    chats = given_record(_record_of(given), "context").conversations
    turns = [turn for chat in chats for turn in chat.conversation.turns]
    if not (questions := [turn.text for turn in turns if turn.role == USER]):
        raise InputError("context needs a question, or messages with a user turn")
    return Asking(questions[-1], {turn.text for turn in turns})


def _query(text: str) -> str:
    if not isinstance(text, str) or not text.strip() or len(text) > _MAX_QUERY_CHARACTERS:
        raise InputError(f"the query must be a text of 1 to {_MAX_QUERY_CHARACTERS:,} characters")
    return text.strip().encode(errors="replace").decode()
