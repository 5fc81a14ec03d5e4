"""Continuous batching: requests join and leave a running batch between two tokens."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from agentmem_compilers.models.decoding.prefixes import PrefixCache, common_length
from agentmem_compilers.models.decoding.replies import ReplyBuilder
from agentmem_compilers.models.decoding.stepping import TokenChooser, at_last_token, compacted_order, edits_of
from agentmem_compilers.models.device import available_bytes, out_of_memory_advice
from agentmem_compilers.models.generator import Decoding, Listener
from agentmem_compilers.models.llm.decoder import Decoder, Prompt
from agentmem_compilers.models.llm.kv import BatchCache, Past
from agentmem_compilers.models.request import LayerEdits, Weights
from agentmem_stores.artifact import Array

_GPU_CHUNK_TOKENS, _SMALL_CHUNK_TOKENS = 4096, 256
_PADDING_TOLERATED, _WORTH_SHARING_TOKENS, _AGEING_SHARE = 24, 32, 0.25
_BATCH_SHARE_OF_FREE, _PREFIX_SHARE_OF_FREE, _SMALL_PREFIX_BYTES = 0.4, 0.2, 2 * 2**30


class Caller(Listener, Protocol):
    @property
    def is_cancelled(self) -> bool: ...

    def finish(self, event: Exception) -> None:
        """End the reply with an error."""


@dataclass(eq=False)
class _Row:
    """A request in progress. `past` covers the first `prefilled` tokens of the prompt.

    `shareable` are the tokens that no memory changes, so that other requests may reuse their keys and values.
    """

    prompt: Prompt
    weights: Weights | None
    scope: str | None
    caller: Caller
    chooser: TokenChooser
    reply: ReplyBuilder
    shareable: Array
    past: Past = field(default_factory=list)
    prefilled: int = 0
    steps_waited: int = 0

    @property
    def remaining(self) -> int:
        return len(self.prompt.tokens) - self.prefilled


@dataclass
class _Batch:
    """The rows that decode under one set of weights, in the order of the cache's rows."""

    rows: list[_Row]
    cache: BatchCache
    edits: list[LayerEdits] | None = None


class Scheduler:
    """Each step prefills one chunk of waiting prompts, shortest first, and then decodes a token of every reply."""

    def __init__(self, decoder: Decoder) -> None:
        self._decoder, self._on_gpu = decoder, decoder.device.type == "cuda"
        self._chunk = _GPU_CHUNK_TOKENS if self._on_gpu else _SMALL_CHUNK_TOKENS
        self._waiting: list[_Row] = []
        self._batches: dict[Weights | None, _Batch] = {}
        free = available_bytes(decoder.device)
        prefix_bytes = min(_PREFIX_SHARE_OF_FREE * free, free if self._on_gpu else _SMALL_PREFIX_BYTES)
        self._max_tokens = _BATCH_SHARE_OF_FREE * free / decoder.token_bytes
        self.prefixes = PrefixCache(int(prefix_bytes / decoder.token_bytes))
        self.reused_tokens = 0

    def __len__(self) -> int:
        return len(self._waiting) + sum(len(batch.rows) for batch in list(self._batches.values()))

    def add(
        self, prompt: Prompt, decoding: Decoding, caller: Caller, weights: Weights | None, scope: str | None
    ) -> None:
        """Queue a request. Scopes share no prefixes, since a quick reply would reveal what another scope had asked."""
        shareable = prompt.tokens[: -1 if prompt.soft_tokens is None else prompt.soft_start]
        chooser, reply = TokenChooser(self._decoder, [prompt], decoding), ReplyBuilder(self._decoder, prompt, caller)
        self._waiting.append(_Row(prompt, weights, scope, caller, chooser, reply, np.array(shareable, np.int32)))

    @torch.no_grad()
    def step(self) -> None:
        self._waiting = [row for row in self._waiting if not row.caller.is_cancelled]
        if rows := self._next_to_prefill():
            with self._running(rows):
                self._prefill(rows)
        for batch in list(self._batches.values()):
            with self._running(batch.rows):
                self._decode(batch)

    @contextmanager
    def _running(self, rows: Sequence[_Row]) -> Iterator[None]:
        """Apply these rows' weights for the block. A failure ends only these rows, and any batch that they are in."""
        weights = rows[0].weights
        try:
            with out_of_memory_advice("lower --batch-size"), weights.applied() if weights else nullcontext():
                yield
        except Exception as error:
            self.prefixes.clear()
            self._waiting = [row for row in self._waiting if row not in rows]
            if (batch := self._batches.get(weights)) and set(rows) & set(batch.rows):
                rows = [*rows, *self._batches.pop(weights).rows]
            for row in rows:
                row.caller.finish(error)

    def _next_to_prefill(self) -> list[_Row]:
        for row in self._waiting:
            row.steps_waited += 1
            if (found := self.prefixes.longest((row.weights, row.scope), row.shareable))[0] > row.prefilled:
                self.reused_tokens += found[0] - row.prefilled
                row.prefilled, row.past = found
        running, chosen = [row for batch in self._batches.values() for row in batch.rows], list[_Row]()
        # A prompt counts as shorter the longer it has waited, so that a long one is not overtaken for ever.
        for row in sorted(
            self._waiting, key=lambda row: row.remaining - _AGEING_SHARE * self._chunk * row.steps_waited
        ):
            together = [*running, *chosen, row]
            longest = max(len(other.prompt.tokens) + len(other.reply.tokens) for other in together)
            if len(together) > 1 and len(together) * longest > self._max_tokens:
                break
            if not chosen or self._may_join(row, chosen):
                chosen.append(row)
        return chosen

    def _may_join(self, row: _Row, chosen: Sequence[_Row]) -> bool:
        """A row that shares a prefix with a chosen row waits a step, and then finds that prefix cached."""
        lengths = [other.remaining for other in (*chosen, row)]
        repeated = max(common_length(row.shareable, other.shareable) for other in chosen) - row.prefilled
        return (
            row.weights == chosen[0].weights
            and len(lengths) * max(lengths) <= self._chunk
            and (self._on_gpu or max(lengths) - min(lengths) <= _PADDING_TOLERATED)
            and repeated < _WORTH_SHARING_TOKENS
        )

    def _prefill(self, rows: list[_Row]) -> None:
        decoder, prompts = self._decoder, [replace(row.prompt, shared=row.prefilled, past=row.past) for row in rows]
        if (first := rows[0]).remaining > self._chunk:
            end = first.prefilled + self._chunk
            first.past, first.prefilled = decoder.past_of(prompts[0], end), end
            return
        hidden, cache = decoder.prefill(prompts, at_last_token(edits_of(prompts)))
        self._waiting = [row for row in self._waiting if row not in rows]
        unfinished = self._add_tokens(rows, hidden)
        for index, row in enumerate(rows):
            row.past = []
            self.prefixes.add((row.weights, row.scope), row.shareable, cache.past(index, len(row.shareable)))
        if not unfinished:
            return
        joining, pasts = [rows[index] for index in unfinished], [cache.view(index) for index in unfinished]
        if batch := self._batches.get(first.weights):
            batch.rows, batch.edits = [*batch.rows, *joining], None
            batch.cache = batch.cache.joined(pasts)
        else:
            self._batches[first.weights] = _Batch(joining, BatchCache(pasts, decoder.device))

    def _decode(self, batch: _Batch) -> None:
        decoder = self._decoder
        if batch.edits is None:
            batch.edits = edits_of([row.prompt for row in batch.rows], decoder.step_rows(batch.cache))
        tokens = torch.tensor([row.reply.tokens[-1:] for row in batch.rows], device=decoder.device)  # [B, 1]
        unfinished = self._add_tokens(batch.rows, decoder.step(decoder.embeddings(tokens), batch.cache, batch.edits))
        if not unfinished:
            del self._batches[batch.rows[0].weights]
        elif len(unfinished) < len(batch.rows):
            batch.cache.keep(torch.tensor(order := compacted_order(unfinished), device=decoder.device))
            batch.rows, batch.cache, batch.edits = [batch.rows[i] for i in order], batch.cache.joined([]), None

    def _add_tokens(self, rows: Sequence[_Row], hidden: Tensor) -> list[int]:
        """Give each row the token that follows its hidden states [B, T, D]. Returns the indices of unfinished rows."""
        logits, unfinished = self._decoder.logits(hidden[:, -1]), []  # [B, V]
        chosen = torch.cat([row.chooser.choose(scores[None], [0]) for row, scores in zip(rows, logits, strict=True)])
        for index, (row, token) in enumerate(zip(rows, chosen.tolist(), strict=True)):
            is_wanted = row.reply.add(token) and len(row.reply.tokens) < row.chooser.limits[0]
            if is_wanted and token not in self._decoder.stop_tokens:
                unfinished.append(index)
            else:
                row.reply.finish()
        return unfinished
