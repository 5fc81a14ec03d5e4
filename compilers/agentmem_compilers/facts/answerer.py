"""A store's answering model, with the adapter that the store has now."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import TYPE_CHECKING

from agentmem_compilers.models.generator import Decoding, write_cached
from agentmem_compilers.models.request import Request, Weights, after_context
from agentmem_compilers.models.runtime import Need, Runtime
from agentmem_compilers.progress import Step
from agentmem_stores.errors import ArtifactError
from agentmem_stores.facts.ledger import FactStore
from agentmem_stores.facts.ledger_writer import open_writer
from agentmem_stores.facts.rounds import current_adapter
from agentmem_stores.sources.kinds import Fact

if TYPE_CHECKING:
    from agentmem_compilers.facts.adapter import Adapter

_ANSWER_TOKENS = 12  # beyond those in which a reply repeats its question
_SHORTEST_LIMIT = 24
_LONGEST_LIMIT = 96
_FRAME_TOKENS = 384  # room for the chat template, the examples and the reply


class Answerer:
    def __init__(self, store: FactStore, runtime: Runtime, batch_size: int = 16) -> None:
        self.store, self.runtime, self._batch_size = store, runtime, batch_size
        self.adapter: Adapter | None = None
        self._stored: Weights | None = None
        self.state: tuple[int, str | None] | None = None
        if model := store.model():
            runtime.add_need(Need("model", *model, store.path))

    @property
    def weights(self) -> Weights | None:
        """The current adapter, either loaded on the local model or as files for an engine."""
        return self.adapter or self._stored

    def check(self) -> None:
        """Refuse any model but the store's, before anything loads."""
        try:
            self.runtime.files("model")
        except ArtifactError as error:
            cause = str(error).partition("; use that")[0]
            path = self.store.path
            raise ArtifactError(f"{cause}; use that model, or `agentmem migrate {path} --model NEW`") from error

    def claim(self) -> None:
        """Load the model, and record it as the store's model if the store has none yet."""
        files, _ = self.runtime.files("model"), self.runtime.decoder
        with open_writer(self.store.path) as writer:
            if known := writer.model():
                known[0].require(files.identity, self.store.path)
            if known != (files.identity, files.location):
                writer.set_model("model", files.identity, files.location)

    def refresh(self) -> None:
        """Load the store's current adapter, if a consolidation or a rollback has changed it.

        Call it in the `reading` block that finds the facts, so that the adapter and the facts belong together.
        """
        with self.store.reading():
            if (state := self.store.state) == self.state:
                return
            if self.state and self.state[1] not in (None, state[1]):
                raise ArtifactError(f"{self.store.path} was migrated to another model meanwhile; run this again")
            files = current_adapter(self.store)
        self.use(None)
        self._stored = None
        if files and self.runtime.settings.engine:
            from agentmem_compilers.models.remote.peft_format import StoredAdapter

            self._stored = StoredAdapter(files)
        elif files:
            from agentmem_compilers.facts.adapter import Adapter

            self.use(Adapter.load(self.runtime.decoder, files))
        self.state = state

    def use(self, adapter: Adapter | None) -> None:
        """Replace the adapter. Pass None to take the old one off the model before a new one is constructed."""
        if self.adapter:
            self.adapter.remove()
        self.adapter = adapter

    def release(self) -> None:
        """Take the adapter off the model until the next `refresh`."""
        self.use(None)
        self.state = None

    def applied(self) -> AbstractContextManager[None]:
        return self.adapter.applied() if self.adapter else nullcontext()

    def fits(self, fact: Fact) -> bool:
        """Tell whether the model's context has room for a probe, the fact and a reply."""
        decoder = self.runtime.decoder
        longest = max([fact.question or "", *fact.paraphrases], key=len)
        return len(decoder.chat.encode_text(2 * fact.text + longest)) + _FRAME_TOKENS < decoder.context

    def write(self, requests: Sequence[Request], stage: str | None = None) -> list[str]:
        """Generate greedy replies that have room to repeat the question and answer it. The store caches them."""
        chat = self.runtime.decoder.chat
        lengths = [len(chat.encode_text(after_context(request.question))) for request in requests]
        order, replies = sorted(range(len(requests)), key=lengths.__getitem__), dict[int, str]()
        for start in range(0, len(order), self._batch_size):
            rows = order[start : start + self._batch_size]
            limit = min(max(_SHORTEST_LIMIT, lengths[rows[-1]] + _ANSWER_TOKENS), _LONGEST_LIMIT)
            decoding = Decoding(limit, batch_size=self._batch_size)
            written = write_cached(self.runtime.writer, [requests[row] for row in rows], decoding, self.store.cache)
            replies.update(zip(rows, (reply.text for reply in written), strict=True))
            if stage:
                self.runtime.progress(Step(stage, len(replies), len(requests)))
        return [replies[row] for row in range(len(requests))]
