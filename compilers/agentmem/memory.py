"""`agentmem.Memory`: hand over messages, and get back what is true now."""

from __future__ import annotations

import builtins
from collections.abc import Iterable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from os import PathLike
from pathlib import Path
from typing import Any, Self
from uuid import UUID

from agentmem_compilers.facts.recollection import Recollection
from agentmem_compilers.jobs.flags import valid_scope
from agentmem_compilers.jobs.keywords import naming_keywords, warning_of
from agentmem_compilers.jobs.options import ViewOptions
from agentmem_compilers.models.runtime import Runtime
from agentmem_compilers.models.settings import ModelSettings
from agentmem_compilers.progress import Note
from agentmem_compilers.workflows.memories import MAX_LISTED, Added, Given, Memories
from agentmem_stores.collection.records import View
from agentmem_stores.facts.forgetting import Forgotten
from agentmem_stores.facts.reports import Listed

Where = Mapping[str, Any] | Sequence[str] | str | None
Scope = str | int | UUID | None
_TURNS_A_BATCH = 16
_KEYWORDS = {"model", "base_url", "encoder", "reranker", "device", "dtype", "scope", "where", "as_of", "keep_both"}
_warn = warning_of(_KEYWORDS)


class Memory:
    """A folder of conversations and facts, which `ask --facts`, `serve` and `mcp` read too. Any thread may use it.

    Args:
        path: The store. The first `add` makes it.
        model: A language model that also writes short facts from what users say. With none, turns alone are kept.
        base_url: An OpenAI-compatible server that has `model`.
        encoder: The sentence encoder of a new store.
        reranker: A cross-encoder that reorders the best hits.
        device: auto, cuda, cuda:N, mps or cpu.
        dtype: auto, fp32, bf16, fp16, or int8 for the language model.
        int8: Run the encoder in 8 bits on a CPU, which is quicker.

    Example:
        with agentmem.Memory("memories") as memory:
            memory.add([{"role": "user", "content": "My dog is called Biscuit."}], scope="ana")
            print(memory.search("What is my dog called?", scope="ana")[0].text)
    """

    @naming_keywords(_KEYWORDS)
    def __init__(
        self,
        path: str | PathLike[str],
        *,
        model: str | PathLike[str] | None = None,
        base_url: str | None = None,
        encoder: str | PathLike[str] | None = None,
        reranker: str | PathLike[str] | None = None,
        device: str = "auto",
        dtype: str = "auto",
        int8: bool = False,
    ) -> None:
        writer, embedder, ranker = (str(name) if name else None for name in (model, encoder, reranker))
        writing = ModelSettings(writer, embedder, base_url, device, dtype, shares_gpu=True)
        finding = replace(writing, model=None, base_url=None, dtype="auto", reranker=ranker, int8_encoder=int8)
        self._open = ExitStack()
        self._writing = self._open.enter_context(Runtime(writing, _warn)) if model else None
        self._memories = Memories(Path(path), self._open.enter_context(Runtime(finding, _warn)))
        self._open.callback(self._memories.close)
        self._memories.store_queued()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Close the store, and give back a GPU's memory."""
        self._open.close()

    @naming_keywords(_KEYWORDS)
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
            messages: Chat messages, a sentence, or a record as `agentmem route` reads it.
            scope: Whose it is. Default: the record's `scope`, `user_id` or `user`. A fact with none is shared.
            id: A name for the conversation, under which later turns can be added alone, or for the fact.
            date: When it was said. Default: now.
            metadata: Fields that hits carry, and that `where` can test.
            valid_until: The last day on which the fact holds.
            profile: Whether the fact is shown for every question. Default: if it is an allergy or the like.
            keep_both: The fact supersedes none, and brings back any that it had superseded.
        """
        added = self._memories.add(
            messages,
            valid_scope(scope),
            metadata,
            keep_both=keep_both,
            id=id,
            date=date,
            valid_until=valid_until,
            profile=profile,
        )
        if self._writing is None or not added.keys:
            return added
        added = added.with_facts(self._memories.write_facts(added.keys, self._writing.write, _TURNS_A_BATCH))
        if added.problem:
            _warn(Note(f"the turns are kept, but no facts were written from {added.unread}: {added.problem}", True))
        return added

    @naming_keywords(_KEYWORDS)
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
        return self._memories.search(query, _view(scope, where), count, str(as_of) if as_of else None)

    @naming_keywords(_KEYWORDS)
    def context(self, messages: Given, scope: Scope = None, *, budget: int | None = None) -> str:
        """Text for a prompt, which is empty if nothing bears on the question. `add` does not learn it again.

        Args:
            messages: Chat messages, whose last user turn is the question, or the question itself.
            scope: Whose memories to give, besides the shared facts.
            budget: About the most tokens.
        """
        return self._memories.context(messages, _view(scope), budget)

    @naming_keywords(_KEYWORDS)
    def list(
        self, scope: Scope = None, *, where: Where = None, limit: int = MAX_LISTED, offset: int = 0
    ) -> builtins.list[Listed]:
        """Every turn, and every fact that has not ended, in order of arrival. See `search` for the arguments."""
        return self._memories.listed(_view(scope, where), limit, offset)

    @naming_keywords(_KEYWORDS)
    def forget(self, ids: str | Iterable[str] | None = None, scope: Scope = None) -> Forgotten:
        """Erase facts, turns or conversations, with all that came from them. With no `ids`, erase the whole `scope`."""
        return self._memories.forget(
            [ids] if isinstance(ids, str) else None if ids is None else [*ids],
            None if scope == "" else valid_scope(scope),
        )


def _view(scope: Scope, where: Where = None) -> View:
    return ViewOptions(scope=valid_scope(scope), where=where).view
