"""The one decoding loop. A job fills it with a batch and drains it; a server adds requests between its steps.

A step prefills some waiting rows, and then decodes the running ones. Keys and values that were computed for one row go
to every waiting row that starts with the same tokens. `Limits` has all that differs between a job and a server.
"""

import math
import traceback
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from statistics import fmean
from typing import Self

import numpy as np
import torch
from cachetools import LRUCache
from torch import Tensor

from agentmem_compilers.models.decoding.batch import Batch, Observer, at_last_token, edits_of, generate_replies
from agentmem_compilers.models.decoding.replies import ReplyRow
from agentmem_compilers.models.device import available_bytes, free_bytes, kv_bytes, out_of_memory_advice
from agentmem_compilers.models.generator import Decoding, Listener
from agentmem_compilers.models.llm.decoder import Decoder, Prompt
from agentmem_compilers.models.llm.kv import BatchCache, Past, length_of
from agentmem_compilers.models.request import Weights
from agentmem_stores.artifact import Array

_STEPS_AHEAD = 8  # launching the next graph is quicker than waiting to read a token back from the GPU
_JOB_SHARE_OF_FREE = 0.5
_SERVER_SHARE_OF_FREE = 0.4
_PREFIX_SHARE_OF_FREE = 1 / 3
_IDLE_GRAPHS_SHARE_OF_FREE = 1 / 32  # enough for the next short request, and no loss to training that may follow
_MOST_GROWTH = 1.5  # `batch_tokens` allows for a prefill's activations, which running rows no longer need
_ROOM_FOR_GAPS = 1.25  # torch counts the gaps between its blocks as free, but no large tensor fits them
_MAX_PROMPTS = 512  # in the prefix cache, whose every look-up compares them all
_GPU_CHUNK_TOKENS = 4096
# The small limits are those of every device but a CUDA GPU.
_SMALL_CHUNK_TOKENS = 256
SMALL_BATCH_TOKENS = 16_384
_SMALL_PREFIX_BYTES = 2 * 2**30
_EVERY_SCOPE = object()

Prefill = Callable[[Sequence[Prompt], int], tuple[Tensor, BatchCache]]
"""Like `Decoder.prefill`, for prompts whose replies will have up to this many tokens."""


@dataclass(frozen=True, kw_only=True)
class Limits:
    """Which rows may run together. By default all do, as one batch, exactly as they are given.

    With `is_live`, rows join a running batch, each token is handed out at once, and an error goes to the listeners of
    the rows that it ends. Otherwise one batch runs at a time, and an error is raised.
    """

    is_live: bool = False
    batch_tokens: Callable[[], float] = lambda: math.inf  # the running rows, times the longest
    chunk_tokens: float = math.inf  # prefilled in one step, padding included
    padding_tokens: float = math.inf  # in a row of a prefill; off a GPU, padding costs as much as text
    padding_share: float = 0  # of the shortest row, which is allowed besides
    ageing_tokens: float = 0  # a prompt counts as this much shorter for each step it waits, so none waits for ever
    worth_sharing_tokens: float = math.inf  # a shorter common prefix is not worth a further pass
    cached_tokens: int = 0  # of earlier prompts, for later ones that start alike

    @classmethod
    def of_job(cls, decoder: Decoder, prompts: Sequence[Prompt], reply_tokens: int) -> Self:
        """For the most tokens a second: whole prompts, in the largest batches that fit."""
        mean_length = fmean(prompt.length for prompt in prompts)

        def batch_tokens() -> float:
            if (free := free_bytes(decoder.device)) is None:
                return SMALL_BATCH_TOKENS
            return _JOB_SHARE_OF_FREE * free / decoder.token_bytes * mean_length / (mean_length + reply_tokens)

        padding = math.inf if decoder.device.type == "cuda" else 96
        return cls(batch_tokens=batch_tokens, padding_tokens=padding, padding_share=0.25, worth_sharing_tokens=16)

    @classmethod
    def of_server(cls, decoder: Decoder) -> Self:
        """For short waits: prompts go in chunks, so that running replies never pause for long."""
        free, on_gpu = available_bytes(decoder.device), decoder.device.type == "cuda"
        chunk = _GPU_CHUNK_TOKENS if on_gpu else _SMALL_CHUNK_TOKENS
        prefix_bytes = min(_PREFIX_SHARE_OF_FREE * free, free if on_gpu else _SMALL_PREFIX_BYTES)
        return cls(
            is_live=True,
            batch_tokens=lambda: _SERVER_SHARE_OF_FREE * free / decoder.token_bytes,
            chunk_tokens=chunk,
            padding_tokens=math.inf if on_gpu else 24,
            ageing_tokens=chunk / 4,
            worth_sharing_tokens=32,
            cached_tokens=int(prefix_bytes / kv_bytes(decoder.config, decoder.dtype)),
        )


class Scheduler:
    """With no `limits`, it has a server's. A latent team gives its own `prefill`."""

    def __init__(
        self,
        decoder: Decoder,
        limits: Limits | None = None,
        prefill: Prefill | None = None,
        observe: Observer | None = None,
    ) -> None:
        self._decoder, self._limits = decoder, limits or Limits.of_server(decoder)
        self._prefill, self._observe = prefill or partial(_plain_prefill, decoder), observe
        self._waiting: list[ReplyRow] = []
        self._batches: dict[Weights | None, Batch] = {}
        self._prefixes = PrefixCache(self._limits.cached_tokens)
        self.reused_tokens = 0

    def __len__(self) -> int:
        """The rows that have not ended. Any thread may ask."""
        return len(self._waiting) + sum(len(batch.rows) for batch in list(self._batches.values()))

    def add(
        self,
        prompt: Prompt,
        decoding: Decoding,
        listener: Listener | None = None,
        weights: Weights | None = None,
        scope: str | None = None,
    ) -> ReplyRow:
        """Queue a request. Only a live scheduler applies `weights`; a job applies its own, once for all steps.

        Scopes share no prefix beyond an agent's own prompt, since a quick reply would reveal what another had asked.
        """
        row = ReplyRow(self._decoder, prompt, decoding, listener, weights, scope)
        if self._limits.is_live:
            self._look_up(row)
        self._waiting.append(row)
        return row

    def _look_up(self, row: ReplyRow) -> None:
        """This replaces the decoder's cached system prefix, which all scopes share and which is not read in chunks.

        A waiting row looks again whenever the cache changes. Otherwise it would keep what the cache has dropped.
        """
        own = self._prefixes.longest(row.partition, row.shareable)
        public = self._prefixes.longest((row.weights, _EVERY_SCOPE), row.shareable[: row.prompt.public])
        tokens, past = max(own, public, key=lambda found: found[0])
        if not row.prefilled or tokens >= row.prompt.shared:
            row.resume_at(tokens, past)

    @torch.no_grad()
    def step(self) -> None:
        is_live = self._limits.is_live
        if is_live:
            self._waiting = [row for row in self._waiting if not (row.listener and row.listener.is_cancelled)]
            self._cut_overgrown()
        if self._waiting and (is_live or not self._batches):
            self._prefill_next()
        for weights in list(self._batches):
            self._advance(weights)
        if self._decoder.captured and not is_live and not len(self):
            self._decoder.captured.forget(_IDLE_GRAPHS_SHARE_OF_FREE * available_bytes(self._decoder.device))

    def _advance(self, weights: Weights | None) -> None:
        batch, is_live = self._batches[weights], self._limits.is_live
        with self._running(batch.rows):
            rows_before = len(batch.rows)
            batch.advance(_STEPS_AHEAD if self._decoder.captured and not is_live else 1)
            if not batch.rows:
                del self._batches[weights]
            elif is_live and len(batch.rows) < rows_before:
                self._make_room([])
                batch.trim()

    def drain(self) -> None:
        while len(self):
            self.step()

    def _cut_overgrown(self) -> None:
        """Rows join by their present length. If they then outgrow the memory, the wordiest ends, so that all do not."""
        rows = [row for batch in self._batches.values() for row in batch.rows]
        if len(rows) > 1 and len(rows) * max(row.length for row in rows) > _MOST_GROWTH * self._limits.batch_tokens():
            max(rows, key=lambda row: row.written).cut()

    def _prefill_next(self) -> None:
        """A job runs each common prefix first, by itself, so that it can batch its rows by what remains of them."""
        limits = self._limits
        if not limits.is_live and (repeated := _repeated_prefixes(self._waiting, limits.worth_sharing_tokens)):
            self._prefill_until(*max(repeated.items(), key=lambda item: item[1]))
        elif rows := self._next_rows():
            first = rows[0]
            self._make_room(rows)
            with self._running(rows):
                if not first.can_cache:
                    generate_replies(self._decoder, rows, self._observe)
                    self._stop_waiting(rows)
                elif first.remaining > limits.chunk_tokens:
                    self._prefill_until(first, first.prompt.shared + int(limits.chunk_tokens))
                else:
                    self._start(rows)

    def _make_room(self, rows: Sequence[ReplyRow]) -> None:
        """Caches give way to the prefill of these rows, and to the copy of the batch that they then join."""
        running = [row for batch in self._batches.values() for row in batch.rows]
        copies = [part for part in (rows, running and [*running, *rows]) if part]
        tokens = sum(len(part) * max(row.length for row in part) for part in copies)
        needed = _ROOM_FOR_GAPS * tokens * self._decoder.token_bytes
        if self._decoder.captured and available_bytes(self._decoder.device) < needed:
            self._decoder.captured.forget()
        while self._prefixes.tokens and available_bytes(self._decoder.device) < needed:
            self._prefixes.drop_oldest()
            for row in set(self._waiting) - set(rows):
                self._look_up(row)

    def _next_rows(self) -> list[ReplyRow]:
        """The shortest waiting row if there is room for it, and those that can go with it, in order of arrival."""
        limits, running = self._limits, [row for batch in self._batches.values() for row in batch.rows]
        for row in self._waiting:
            row.steps_waited += 1
        queue = sorted(self._waiting, key=lambda row: row.remaining - limits.ageing_tokens * row.steps_waited)
        first, chosen, room = queue[0], set[ReplyRow](), limits.batch_tokens()
        longest = max((row.length for row in running), default=0)  # the columns of the cache
        narrowest = widest = first.remaining  # the chosen rows' columns in the prefill
        for row in queue:
            low, high = min(narrowest, row.remaining), max(widest, row.remaining)
            if chosen and (
                not self._are_alike(first, row)
                or high - low > limits.padding_tokens + limits.padding_share * low
                or (len(chosen) + 1) * high > limits.chunk_tokens
                or (limits.is_live and self._repeats(row, chosen))
            ):
                continue
            longest, narrowest, widest = max(longest, row.length), low, high
            if (running or chosen) and (len(running) + len(chosen) + 1) * longest > room:
                break
            chosen.add(row)
        return [row for row in self._waiting if row in chosen]

    def _are_alike(self, first: ReplyRow, second: ReplyRow) -> bool:
        """Under `generate`, a row goes alone if padding changes its logits, or if a longer row would."""
        decoder = self._decoder
        if (first.weights, first.can_cache) != (second.weights, second.can_cache):
            return False
        return first.can_cache or (decoder.abilities.padding and decoder.cached_context == decoder.context)

    def _repeats(self, row: ReplyRow, chosen: Iterable[ReplyRow]) -> bool:
        """Whether a row had better wait a step, and then take its prefix from one of the `chosen`."""
        longest = max(_shared_tokens(row, other) for other in chosen)
        return longest - row.prompt.shared >= self._limits.worth_sharing_tokens

    def _prefill_until(self, row: ReplyRow, tokens: int) -> None:
        row.prefilled += tokens - row.prompt.shared
        row.resume_at(tokens, past := self._decoder.past_of(row.prompt, tokens))
        self._share(row, past)

    def _start(self, rows: list[ReplyRow]) -> None:
        hidden, cache = self._prefill([row.prompt for row in rows], max(row.limit for row in rows))
        self._stop_waiting(rows)
        for index, row in enumerate(rows):
            self.reused_tokens += row.count_cached()
            row.resume_at(0, [])  # frees its copy of the prefix
            if self._may_cache(len(row.shareable)):
                self._prefixes.add(row.partition, row.shareable, cache.past(index, len(row.shareable)))
                self._keep_public(row, partial(cache.past, index))
        for row in self._waiting if self._limits.is_live else ():
            self._look_up(row)
        batch = Batch(self._decoder, rows, cache, self._observe)
        batch.begin(hidden)
        if batch.rows and (running := self._batches.setdefault(rows[0].weights, batch)) is not batch:
            running.join(batch)

    def _may_cache(self, tokens: int) -> bool:
        """A prompt is copied before any other is dropped, and the copy must leave room for the next step."""
        needed = _ROOM_FOR_GAPS * tokens * kv_bytes(self._decoder.config, self._decoder.dtype)
        return 0 < tokens <= self._limits.cached_tokens and needed < available_bytes(self._decoder.device)

    def _keep_public(self, row: ReplyRow, past_of: Callable[[int], Past]) -> None:
        partition, tokens = (row.weights, _EVERY_SCOPE), row.shareable[: row.prompt.public]
        if self._prefixes.longest(partition, tokens)[0] < len(tokens):
            self._prefixes.add(partition, tokens, past_of(len(tokens)))

    def _share(self, source: ReplyRow, past: Past) -> None:
        """Give the start of a row's keys and values to each waiting row that starts with the same tokens."""
        for row in self._waiting:
            length = min(_shared_tokens(source, row), length_of(past))
            if length > row.prompt.shared:
                row.resume_at(length, past)

    def _stop_waiting(self, rows: Sequence[ReplyRow]) -> None:
        started = set(rows)
        self._waiting = [row for row in self._waiting if row not in started]

    @contextmanager
    def _running(self, rows: Sequence[ReplyRow]) -> Iterator[None]:
        """If live, apply these rows' weights. A failure then ends only these rows, and any batch that they are in."""
        if not self._limits.is_live:
            yield
            return
        weights = rows[0].weights
        try:
            with out_of_memory_advice("lower --batch-size"), weights.applied() if weights else nullcontext():
                yield
        except Exception as error:
            self._recover(rows, error)

    def _recover(self, rows: Sequence[ReplyRow], error: Exception) -> None:
        """Free every cache. Rows whose prefill ran out of memory then get one more try, and any others end."""
        for cause in filter(None, (error, error.__cause__)):
            traceback.clear_frames(cause.__traceback__)  # their tensors would live as long as the error
        self._prefixes.clear()
        if self._decoder.captured:
            self._decoder.captured.forget()
        for row in [*rows, *self._waiting]:
            row.resume_at(0, [])
            row.prefilled = 0
        is_untouched = all(row in self._waiting and not (row.written or row.is_retried) for row in rows)
        if is_untouched and isinstance(error.__cause__, torch.OutOfMemoryError):
            for row in rows:
                row.is_retried = True
            return
        self._stop_waiting(rows)
        if (batch := self._batches.get(rows[0].weights)) and set(rows) & set(batch.rows):
            rows = [*rows, *self._batches.pop(rows[0].weights).rows]
        for row in rows:
            if row.listener and row.reply is None:
                row.listener.finish(error)


def _plain_prefill(decoder: Decoder, prompts: Sequence[Prompt], reply_tokens: int) -> tuple[Tensor, BatchCache]:
    return decoder.prefill(prompts, at_last_token(edits_of(prompts)))


def _shared_tokens(first: ReplyRow, second: ReplyRow) -> int:
    """How many tokens' keys and values one row could take from the other."""
    if first.weights != second.weights:
        return 0
    end = None if first.partition == second.partition else min(first.prompt.public, second.prompt.public)
    return _common_length(first.shareable[:end], second.shareable)


def _repeated_prefixes(rows: Sequence[ReplyRow], worth_tokens: float) -> dict[ReplyRow, int]:
    """The length of the longest prefix that a row has in common with another, if over `worth_tokens` of it must run."""
    lengths = dict.fromkeys(rows, 0)
    # In sorted order, each prompt is next to the one with which it shares the longest prefix.
    for left, right in pairwise(sorted(rows, key=lambda row: row.shareable.tobytes())):
        lengths[right] = _shared_tokens(left, right)
        lengths[left] = max(lengths[left], lengths[right])
    return {row: length for row, length in lengths.items() if length > row.prompt.shared + worth_tokens}


class PrefixCache:
    """Earlier prompts' keys and values. Past `max_tokens`, the least recently used are dropped."""

    def __init__(self, max_tokens: int) -> None:
        self._pasts = LRUCache[tuple[object, bytes], Past](max_tokens, length_of)

    @property
    def tokens(self) -> int:
        return int(self._pasts.currsize)

    def longest(self, partition: object, tokens: Array) -> tuple[int, Past]:
        """The length of the longest cached prefix of `tokens`, and keys and values that start with it."""
        lengths = self._common_lengths(partition, tokens)
        if not any(lengths.values()):
            return 0, []
        best = max(lengths, key=lengths.__getitem__)
        return lengths[best], self._pasts[partition, best]

    def add(self, partition: object, tokens: Array, past: Past) -> None:
        """Cache a prompt. It replaces any cached prompt that it starts with, such as an earlier turn's."""
        if len(tokens) > self._pasts.maxsize:
            return
        for known, length in self._common_lengths(partition, tokens).items():
            if length * tokens.itemsize == len(known):
                del self._pasts[partition, known]
        self._pasts[partition, tokens.tobytes()] = past
        if len(self._pasts) > _MAX_PROMPTS:
            self.drop_oldest()

    def drop_oldest(self) -> None:
        self._pasts.popitem()

    def clear(self) -> None:
        self._pasts.clear()

    def _common_lengths(self, partition: object, tokens: Array) -> dict[bytes, int]:
        prompts = [known for owner, known in self._pasts if owner == partition]
        return {known: _common_length(tokens, np.frombuffer(known, tokens.dtype)) for known in prompts}


def _common_length(first: Array, second: Array) -> int:
    shorter = min(len(first), len(second))
    differing = np.flatnonzero(first[:shorter] != second[:shorter])
    return int(differing[0]) if len(differing) else shorter
