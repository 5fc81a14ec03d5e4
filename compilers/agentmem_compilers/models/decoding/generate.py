"""Batched decoding. In fp32, a batch gives the same replies as its rows one by one."""

from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import nullcontext
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from agentmem_compilers.models.decoding.fallback import generate_steps
from agentmem_compilers.models.decoding.replies import ReplyBuilder
from agentmem_compilers.models.decoding.sharing import with_shared_starts
from agentmem_compilers.models.decoding.stepping import (
    DecodedStep,
    TokenChooser,
    at_last_token,
    compacted_order,
    edits_of,
)
from agentmem_compilers.models.device import free_bytes, out_of_memory_advice
from agentmem_compilers.models.generator import Decoding, Echo, Listener, Reply
from agentmem_compilers.models.llm.decoder import Decoder, Prompt
from agentmem_compilers.models.llm.kv import BatchCache
from agentmem_compilers.models.request import Request

_STEPS_AHEAD = 8  # launching the next graph is quicker than waiting to read a token back from the GPU
_BATCH_SHARE_OF_FREE = 0.5
_GPU_BATCH_TOKENS, _SMALL_BATCH_TOKENS, _PADDING_TOLERATED = 131_072, 16_384, 96
_MEMORY_ADVICE = "lower --batch-size or --max-new-tokens"


@torch.no_grad()
def decode(decoder: Decoder, prompts: Sequence[Prompt], decoding: Decoding) -> Iterator[DecodedStep]:
    """Yield each step, stop tokens included. A finished row leaves the batch."""
    if not all(decoder.can_cache(prompt, decoding.max_new_tokens) for prompt in prompts):
        for group in _fallback_groups(decoder, prompts, decoding):
            generate_steps(decoder, [prompts[row] for row in group], decoding, (steps := list[DecodedStep]()).append)
            yield from (replace(step, rows=[group[row] for row in step.rows]) for step in steps)
        return
    hidden, cache = decoder.prefill(prompts, at_last_token(edits_of(prompts)))
    yield from decode_from(decoder, prompts, hidden, cache, decoding)


@torch.no_grad()
def decode_from(
    decoder: Decoder, prompts: Sequence[Prompt], hidden: Tensor, cache: BatchCache, decoding: Decoding
) -> Iterator[DecodedStep]:
    """Like `decode`, for prompts that are already in the cache. `hidden` [B, T, D] are their final hidden states."""
    rows, chooser = list(range(len(prompts))), TokenChooser(decoder, prompts, decoding)
    limits, edits = chooser.limits, edits_of(prompts, decoder.step_rows(cache))
    ahead = _STEPS_AHEAD if (decoder.compiled or decoder.captured) and not chooser.grammar else 1
    pending: list[tuple[Tensor, Tensor]] = []  # the tokens and logits of steps that are not yet yielded
    for written in range(1, max(limits) + 1):
        logits = decoder.logits(hidden[:, -1])  # [B, V]
        chosen = chooser.choose(logits, rows)  # [B]
        pending.append((chosen, logits))
        if len(pending) == ahead or any(written == limits[row] for row in rows):
            unfinished = yield from _yield_pending(pending, rows, decoder)
            pending, active = [], compacted_order([index for index in unfinished if written < limits[rows[index]]])
            if not active:
                return
            if len(active) < len(rows):
                kept = torch.tensor(active, device=decoder.device)
                rows, chosen = [rows[index] for index in active], chosen[kept]
                cache.keep(kept)
                edits = edits_of([prompts[row] for row in rows], decoder.step_rows(cache))
        hidden = decoder.step(decoder.embeddings(chosen[:, None]), cache, edits)


def _yield_pending(
    pending: Sequence[tuple[Tensor, Tensor]], rows: list[int], decoder: Decoder
) -> Generator[DecodedStep, None, list[int]]:
    """Yield steps of tokens [B] and logits [B, V], each row up to its end. Returns the indices of unfinished rows."""
    active = list(range(len(rows)))
    for tokens, (_, logits) in zip(torch.stack([chosen for chosen, _ in pending]).tolist(), pending, strict=True):
        if active:
            active_logits = logits if len(active) == len(rows) else logits[active]
            yield (step := DecodedStep([rows[i] for i in active], [tokens[i] for i in active], active_logits))
            active = [i for i in active if rows[i] not in step.ended and tokens[i] not in decoder.stop_tokens]
    return active


def groups_of(prompts: Sequence[Prompt], on_gpu: bool, gpu_tokens: int = _GPU_BATCH_TOKENS) -> list[list[int]]:
    """Split rows into batches. Long prompts go few at a time.

    Off the GPU, padding costs as much as text, so only rows of similar lengths go together.
    """
    unshared = [len(prompt.tokens) - prompt.shared for prompt in prompts]
    groups: list[list[int]] = [[]]
    longest = 0
    for row in sorted(range(len(prompts)), key=unshared.__getitem__):
        longest = max(longest, len(prompts[row].tokens))
        is_full = (len(groups[-1]) + 1) * longest > (gpu_tokens if on_gpu else _SMALL_BATCH_TOKENS)
        if groups[-1] and (
            is_full or (not on_gpu and unshared[row] > 1.25 * unshared[groups[-1][0]] + _PADDING_TOLERATED)
        ):
            groups.append([])
            longest = len(prompts[row].tokens)
        groups[-1].append(row)
    return [sorted(group) for group in groups]


def groups_for(decoder: Decoder, prompts: Sequence[Prompt], reply_tokens: int) -> list[list[int]]:
    """Like `groups_of`, with batches sized to the free memory of the decoder's GPU."""
    if (free := free_bytes(decoder.device)) is None:
        return groups_of(prompts, False)
    mean_length = sum(len(prompt.tokens) for prompt in prompts) / len(prompts)
    tokens_that_fit = _BATCH_SHARE_OF_FREE * free / decoder.token_bytes
    return groups_of(prompts, True, int(tokens_that_fit * mean_length / (mean_length + reply_tokens)))


def _fallback_groups(decoder: Decoder, prompts: Sequence[Prompt], decoding: Decoding) -> list[list[int]]:
    """Each row goes alone if padding changes the model's logits, or if a long row would change a short one's."""
    if decoder.abilities.padding and decoder.cached_context == decoder.context:
        return groups_for(decoder, [replace(prompt, shared=0) for prompt in prompts], decoding.max_new_tokens)
    return [[row] for row in range(len(prompts))]


class LocalGenerator:
    """A decoder as a `TextGenerator`."""

    def __init__(self, decoder: Decoder) -> None:
        self.decoder = decoder

    @property
    def cache_key(self) -> str:
        return self.decoder.cache_key

    def check(self, request: Request) -> None:
        self.decoder.prompt(request)

    def write(
        self, requests: Sequence[Request], decoding: Decoding, on_text: Callable[[str], None] | None = None
    ) -> list[Reply]:
        return self.stream(requests, decoding, Echo.for_first(on_text, len(requests)))

    def stream(
        self, requests: Sequence[Request], decoding: Decoding, listeners: Sequence[Listener | None]
    ) -> list[Reply]:
        replies: dict[int, Reply] = {}
        for weights in dict.fromkeys(request.weights for request in requests):
            rows = [row for row, request in enumerate(requests) if request.weights == weights]
            with weights.applied() if weights else nullcontext():
                written = self._write([requests[row] for row in rows], decoding, [listeners[row] for row in rows])
                replies.update(zip(rows, written, strict=True))
        return [replies[row] for row in range(len(requests))]

    def _write(
        self, requests: Sequence[Request], decoding: Decoding, listeners: Sequence[Listener | None]
    ) -> list[Reply]:
        decoder, prompts = self.decoder, [self.decoder.prompt(request) for request in requests]
        cached = [row for row, prompt in enumerate(prompts) if decoder.can_cache(prompt, decoding.max_new_tokens)]
        others, collector = sorted(set(range(len(prompts))) - set(cached)), ReplyCollector(decoder, prompts, listeners)
        with out_of_memory_advice(_MEMORY_ADVICE):
            with_prefixes = with_shared_starts(decoder, [prompts[row] for row in cached]) if cached else []
            for group in groups_for(decoder, with_prefixes, decoding.max_new_tokens) if cached else ():
                collector.run(
                    [cached[index] for index in group], decode(decoder, [with_prefixes[p] for p in group], decoding)
                )
            for group in _fallback_groups(decoder, [prompts[row] for row in others], decoding) if others else ():
                rows = [others[index] for index in group]
                generate_steps(decoder, [prompts[row] for row in rows], decoding, partial(collector.take, rows))
                collector.finish(rows)
        return collector.replies


class ReplyCollector:
    """Collects the replies to prompts that are decoded in groups. A step's rows are indices into its group."""

    def __init__(self, decoder: Decoder, prompts: Sequence[Prompt], listeners: Sequence[Listener | None]) -> None:
        self._builders = [ReplyBuilder(decoder, *pair) for pair in zip(prompts, listeners, strict=True)]
        self._finished: dict[int, Reply] = {}

    @property
    def replies(self) -> list[Reply]:
        return [self._finished[row] for row in range(len(self._builders))]

    def run(self, group: Sequence[int], steps: Iterable[DecodedStep]) -> None:
        with out_of_memory_advice(_MEMORY_ADVICE):
            for step in steps:
                self.take(group, step)
        self.finish(group)

    def take(self, group: Sequence[int], step: DecodedStep) -> None:
        self.finish(set(group) - {group[index] for index in step.rows})
        for index, token in zip(step.rows, step.tokens, strict=True):
            if not self._builders[group[index]].add(token):
                step.ended.add(index)

    def finish(self, rows: Iterable[int]) -> None:
        for row in set(rows) - self._finished.keys():
            self._finished[row] = self._builders[row].finish()
