"""Batched decoding. In fp32, a batch gives the same replies as its rows one by one."""

from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from functools import partial

import torch
from torch import Tensor

from agentmem_compilers.models.decoder import Decoder, Prompt
from agentmem_compilers.models.device import free_bytes, out_of_memory_advice, token_bytes
from agentmem_compilers.models.grammar import Grammar
from agentmem_compilers.models.kv import BatchCache
from agentmem_compilers.models.memory import LayerEdits, Request
from agentmem_compilers.models.sampling import Sampler
from agentmem_compilers.models.sharing import with_shared_starts
from agentmem_compilers.models.writer import Decoding, Listener, Reply, without_thinking
from agentmem_stores.hashing import content_hash
from agentmem_stores.sources.messages import ToolCall

_STEPS_AHEAD = 8  # a compiled step is quicker than waiting for the GPU to tell its token
_BATCH_SHARE_OF_FREE = 0.5
_GPU_BATCH_TOKENS, _SMALL_BATCH_TOKENS, _PADDING_TOLERATED = 131_072, 16_384, 96


@dataclass(frozen=True)
class DecodedStep:
    """One new token for each row that is still writing, and the logits [B, V] that chose them.

    A row that the caller adds to `ended` writes no more.
    """

    rows: list[int]
    tokens: list[int]
    logits: Tensor
    ended: set[int] = field(default_factory=set)


@torch.no_grad()
def decode(decoder: Decoder, prompts: Sequence[Prompt], decoding: Decoding) -> Iterator[DecodedStep]:
    """Yield each step, stop tokens included. A finished row leaves the batch."""
    hidden, cache = decoder.prefill(prompts, at_last_token(edits_of(prompts)))
    yield from decode_from(decoder, prompts, hidden, cache, decoding)


@torch.no_grad()
def decode_from(
    decoder: Decoder, prompts: Sequence[Prompt], hidden: Tensor, cache: BatchCache, decoding: Decoding
) -> Iterator[DecodedStep]:
    """Like `decode`, for prompts that are in the cache already and ended in `hidden` [B, T, D]."""
    rows = list(range(len(prompts)))
    limits = [min(decoding.max_new_tokens, decoder.context - len(prompt.tokens)) for prompt in prompts]
    sampler, toolsets = Sampler(decoding, [prompt.tokens for prompt in prompts]), [p.toolset for p in prompts]
    grammar = Grammar(decoder, decoding.schema, toolsets) if decoding.schema or any(toolsets) else None
    edits = edits_of(prompts, decoder.step_rows(cache))
    ahead, untold = _STEPS_AHEAD if decoder.compiled and not grammar else 1, list[tuple[Tensor, Tensor]]()
    for written in range(1, max(limits) + 1):
        logits = decoder.logits(hidden[:, -1])  # [B, V]
        allowed = grammar.restrict(logits, rows) if grammar else logits
        chosen = sampler.choose(allowed, rows)  # [B]
        if grammar:
            grammar.advance(chosen.tolist(), rows)
        untold.append((chosen, logits))
        if len(untold) == ahead or any(written == limits[row] for row in rows):
            unfinished = yield from _told(untold, rows, decoder)
            untold, going = [], _filling_gaps([place for place in unfinished if written < limits[rows[place]]])
            if not going:
                return
            if len(going) < len(rows):
                kept = torch.tensor(going, device=decoder.device)
                rows, chosen = [rows[place] for place in going], chosen[kept]
                cache.keep(kept)
                edits = edits_of([prompts[row] for row in rows], decoder.step_rows(cache))
        hidden = decoder.step(decoder.embeddings(chosen[:, None]), cache, edits)


def _told(
    untold: Sequence[tuple[Tensor, Tensor]], rows: list[int], decoder: Decoder
) -> Generator[DecodedStep, None, list[int]]:
    """Yield steps of tokens [B] and logits [B, V], each row up to its end. Returns the places of those that go on."""
    going = list(range(len(rows)))
    for tokens, (_, logits) in zip(torch.stack([chosen for chosen, _ in untold]).tolist(), untold, strict=True):
        if going:
            own = logits if len(going) == len(rows) else logits[going]
            yield (step := DecodedStep([rows[i] for i in going], [tokens[i] for i in going], own))
            going = [i for i in going if rows[i] not in step.ended and tokens[i] not in decoder.stop_tokens]
    return going


def _filling_gaps(going: list[int]) -> list[int]:
    """The same rows, with the last ones in the places of those that left, so that the others' caches stay put."""
    staying, late = set(going), [row for row in going if row >= len(going)]
    return [place if place in staying else late.pop() for place in range(len(going))]


def edits_of(prompts: Sequence[Prompt], rows: int = 0) -> list[LayerEdits]:
    """What the prompts' hooks do to a batch, which may have more `rows`."""
    states = [{hook.source: hook.state for hook in prompt.hooks} for prompt in prompts] + [{}] * (rows - len(prompts))
    sources = dict.fromkeys(source for row in states for source in row)
    return [source.edits([row.get(source) for row in states]) for source in sources]


def at_last_token(edits: Sequence[LayerEdits]) -> list[LayerEdits]:
    return [{layer: partial(_edit_last, edit) for layer, edit in by_layer.items()} for by_layer in edits]


def _edit_last(edit: Callable[[Tensor], Tensor], hidden: Tensor) -> Tensor:
    return torch.cat([hidden[:, :-1], edit(hidden[:, -1:])], dim=1)


def groups_of(prompts: Sequence[Prompt], on_gpu: bool, gpu_tokens: int = _GPU_BATCH_TOKENS) -> list[list[int]]:
    """The rows that decode together. Long prompts go few at a time; off the GPU, padding costs as much as text."""
    own = [len(prompt.tokens) - prompt.shared for prompt in prompts]
    groups: list[list[int]] = [[]]
    longest = 0
    for row in sorted(range(len(prompts)), key=own.__getitem__):
        longest = max(longest, len(prompts[row].tokens))
        is_full = (len(groups[-1]) + 1) * longest > (gpu_tokens if on_gpu else _SMALL_BATCH_TOKENS)
        if groups[-1] and (is_full or (not on_gpu and own[row] > 1.25 * own[groups[-1][0]] + _PADDING_TOLERATED)):
            groups.append([])
            longest = len(prompts[row].tokens)
        groups[-1].append(row)
    return [sorted(group) for group in groups]


def groups_for(decoder: Decoder, prompts: Sequence[Prompt], reply_tokens: int) -> list[list[int]]:
    """`groups_of`, sized to the memory that the decoder's card has free."""
    if (free := free_bytes(decoder.device)) is None:
        return groups_of(prompts, False)
    mean = sum(len(prompt.tokens) for prompt in prompts) / len(prompts)
    held = _BATCH_SHARE_OF_FREE * free / token_bytes(decoder.model.config.get_text_config(), decoder.dtype)
    return groups_of(prompts, True, int(held * mean / (mean + reply_tokens)))


class LocalWriter:
    """A decoder as a `Writer`."""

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
        listeners = [_Echo(on_text) if on_text and not row else None for row in range(len(requests))]
        return self.stream(requests, decoding, listeners)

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
        prompts = with_shared_starts(self.decoder, [self.decoder.prompt(request) for request in requests])
        runs = (
            (group, decode(self.decoder, [prompts[row] for row in group], decoding))
            for group in groups_for(self.decoder, prompts, decoding.max_new_tokens)
        )
        return collect_replies(self.decoder, prompts, runs, listeners)


@dataclass(frozen=True)
class _Echo:
    on_text: Callable[[str], None]

    def hear(self, piece: str, tokens: int) -> bool:
        if piece:
            self.on_text(piece)
        return True

    def end(self, reply: Reply) -> None:
        pass


def collect_replies(
    decoder: Decoder,
    prompts: Sequence[Prompt],
    runs: Iterable[tuple[list[int], Iterator[DecodedStep]]],
    listeners: Sequence[Listener | None],
) -> list[Reply]:
    """Each run is a group of rows and the steps that decode them."""
    written: list[list[int]] = [[] for _ in prompts]
    shown, replies = [0] * len(prompts), dict[int, Reply]()

    def tell(row: int, listener: Listener, text: str) -> bool:
        piece, shown[row] = text[shown[row] :], max(shown[row], len(text))
        return listener.hear(piece, len(written[row]))

    def finish(rows: Iterable[int]) -> None:
        for row in rows:
            tokens = written[row]
            is_cut = tokens[-1] not in decoder.stop_tokens
            text, calls = _words_and_calls(decoder, prompts[row], tokens)
            replies[row] = Reply(text, len(prompts[row].tokens), len(tokens), is_cut, tool_calls=calls)
            if listener := listeners[row]:
                tell(row, listener, replies[row].text)
                listener.end(replies[row])

    with out_of_memory_advice("lower --batch-size or --max-new-tokens"):
        for group, steps in runs:
            for step in steps:
                finish(set(group) - replies.keys() - {group[place] for place in step.rows})
                for place, token in zip(step.rows, step.tokens, strict=True):
                    written[row := group[place]].append(token)
                    listener = listeners[row]
                    if listener and not tell(row, listener, _settled_words(decoder, prompts[row], written[row])):
                        step.ended.add(place)
            finish(set(group) - replies.keys())
    return [replies[row] for row in range(len(prompts))]


def _words_and_calls(decoder: Decoder, prompt: Prompt, tokens: list[int]) -> tuple[str, tuple[ToolCall, ...]]:
    if not (prompt.toolset and prompt.toolset.allowed):
        return decoder.text(tokens), ()
    words, calls = _split(decoder, tokens)
    seed = content_hash(prompt.tokens, tokens)  # ids differ within a conversation, and repeat when it is run again
    named = (replace(call, id=f"call_{content_hash(seed, place)[:24]}") for place, call in enumerate(calls))
    return without_thinking(words), tuple(named)


def _split(decoder: Decoder, tokens: list[int]) -> tuple[str, tuple[ToolCall, ...]]:
    return decoder.chat.split_reply([token for token in tokens if token not in decoder.stop_tokens])


def _settled_words(decoder: Decoder, prompt: Prompt, tokens: list[int]) -> str:
    """The words so far, less an ending that may be half of a character or the start of a call."""
    if not (prompt.toolset and prompt.toolset.allowed):
        return decoder.text(tokens).rstrip("\ufffd")
    words = without_thinking(_split(decoder, tokens)[0]).rstrip("\ufffd")
    marker = decoder.chat.tool_support.form.marker
    started = next((marker[:size] for size in range(len(marker), 0, -1) if words.endswith(marker[:size])), "")
    return words.removesuffix(started).rstrip()
