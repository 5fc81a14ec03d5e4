"""Rows that decode together: on our cache, or with the model's own `generate` for what that cannot hold."""

from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor
from transformers import GenerationConfig, LogitsProcessorList, StoppingCriteriaList

from agentmem_compilers.models.decoding.replies import ReplyRow
from agentmem_compilers.models.decoding.sampling import choose
from agentmem_compilers.models.llm.decoder import Decoder, Prompt
from agentmem_compilers.models.llm.kv import BatchCache
from agentmem_compilers.models.request import LayerEdits

Observer = Callable[[list[ReplyRow], list[int], Tensor], None]
"""Sees each step: the rows that are still writing, their new tokens, and the logits [B, V] that chose those."""


class Batch:
    """Prefilled rows, in the order of the cache's rows. A row leaves when its reply ends."""

    def __init__(self, decoder: Decoder, rows: list[ReplyRow], cache: BatchCache, observe: Observer | None) -> None:
        self.rows, self._decoder, self._cache, self._observe = rows, decoder, cache, observe
        self._tokens = torch.empty(0)  # [B]: each row's newest token, which is not yet in the cache
        self._edits: list[LayerEdits] | None = None

    def begin(self, hidden: Tensor) -> None:
        """Give each row its first token, from the final hidden states [B, T, D] of the prompts."""
        self._hand_out([self._choose(hidden)])

    def advance(self, steps: int) -> None:
        """Decode up to `steps` tokens of every row. They are read back from the device together, at the end."""
        decoder, rows, chosen = self._decoder, self.rows, []
        if self._edits is None:
            self._edits = edits_of([row.prompt for row in rows])
        for _ in range(min(1 if row.sampler.reads_tokens else min(steps, row.limit - row.written) for row in rows)):
            hidden = decoder.step(decoder.embeddings(self._tokens[:, None]), self._cache, self._edits)
            chosen.append(self._choose(hidden))
        self._hand_out(chosen)

    def join(self, other: "Batch") -> None:
        self.rows, self._edits = [*self.rows, *other.rows], None
        self._tokens = torch.cat([self._tokens, other._tokens])
        self._cache = self._cache.joined([other._cache.view(index) for index in range(len(other.rows))])

    def trim(self) -> None:
        """Free the columns that only rows which have left were using, if they are many."""
        self._cache = self._cache.joined([])

    def _choose(self, hidden: Tensor) -> tuple[Tensor, Tensor]:
        logits = self._decoder.logits(hidden[:, -1])  # [B, V]
        self._tokens = choose([row.sampler for row in self.rows], logits)
        return self._tokens, logits

    def _hand_out(self, chosen: Sequence[tuple[Tensor, Tensor]]) -> None:
        """Give the rows each step's tokens [B], and drop the rows that have ended."""
        for tokens, (_, logits) in zip(torch.stack([tokens for tokens, _ in chosen]).tolist(), chosen, strict=True):
            _deliver(self.rows, tokens, logits, self._observe)
        kept = _compacted_order(_unfinished(self.rows))
        if 0 < len(kept) < len(self.rows):
            indices = torch.tensor(kept, device=self._decoder.device)
            self._cache.keep(indices)
            self._tokens, self._edits = self._tokens[indices], None
        self.rows = [self.rows[index] for index in kept]


def _deliver(rows: Sequence[ReplyRow], tokens: Sequence[int], logits: Tensor, observe: Observer | None) -> None:
    """Give a step's tokens to the rows that are still writing."""
    active = _unfinished(rows)
    if observe and active:
        active_logits = logits if len(active) == len(rows) else logits[active]
        observe([rows[index] for index in active], [tokens[index] for index in active], active_logits)
    for index in active:
        rows[index].take(tokens[index])


def _unfinished(rows: Sequence[ReplyRow]) -> list[int]:
    return [index for index, row in enumerate(rows) if row.reply is None]


def _compacted_order(kept: list[int]) -> list[int]:
    """Order the kept rows so that the last ones fill the gaps left by dropped rows, and no other row's cache moves."""
    kept_set, movers = set(kept), [row for row in kept if row >= len(kept)]
    return [index if index in kept_set else movers.pop() for index in range(len(kept))]


def generate_replies(decoder: Decoder, rows: Sequence[ReplyRow], observe: Observer | None) -> None:
    """Write whole replies with the model's own `generate`. Our samplers still choose the tokens.

    Several rows at once need a decoder with `abilities.padding`.
    """
    prompts = [row.prompt for row in rows]

    def force_choice(_: Tensor, logits: Tensor) -> Tensor:
        """Turn logits [B, V] into scores that leave `generate` only our chosen token in each row."""
        active = _unfinished(rows)
        active_rows, active_logits = [rows[index] for index in active], logits[active]
        chosen = choose([row.sampler for row in active_rows], active_logits)
        _deliver(active_rows, chosen.tolist(), active_logits, observe)
        scores = torch.full_like(logits, -torch.inf)
        scores[:, 0] = -1  # a row that has ended gets token 0
        scores[active, chosen] = 0
        return scores

    def is_done(tokens: Tensor, *_: object, **__: object) -> Tensor:
        return torch.full((len(tokens),), not _unfinished(rows), device=tokens.device)

    tokens, mask = decoder.pad([prompt.tokens for prompt in prompts], "left")
    has_soft_tokens = any(prompt.soft_tokens is not None for prompt in prompts)
    inputs = decoder.model_inputs(decoder.embed(prompts)[0]) if has_soft_tokens else {}
    # A model that drops its cache midway reads the reply again, so the edits cover all of it.
    edits = at_last_token(edits_of(prompts), lambda: max(row.written for row in rows) + 1)
    original_config = decoder.model.generation_config
    decoder.model.generation_config = GenerationConfig()  # the model's own penalties would change the logits
    try:
        with decoder.editing(*edits):
            decoder.model.generate(
                input_ids=tokens,
                attention_mask=mask.long(),
                max_new_tokens=max(row.limit for row in rows),
                pad_token_id=0,
                logits_processor=LogitsProcessorList([force_choice]),
                stopping_criteria=StoppingCriteriaList([is_done]),
                **inputs,
            )
    finally:
        decoder.model.generation_config = original_config


def edits_of(prompts: Sequence[Prompt]) -> list[LayerEdits]:
    """The layer edits that the prompts' hooks make to a batch."""
    states = [{hook.source: hook.state for hook in prompt.hooks} for prompt in prompts]
    sources = dict.fromkeys(source for row in states for source in row)
    return [source.edits([row.get(source) for row in states]) for source in sources]


def at_last_token(edits: Sequence[LayerEdits], count: Callable[[], int] = lambda: 1) -> list[LayerEdits]:
    """The same edits, on only the last `count()` columns of each pass."""
    return [{layer: partial(_edit_last, edit, count) for layer, edit in by_layer.items()} for by_layer in edits]


def _edit_last(edit: Callable[[Tensor], Tensor], count: Callable[[], int], hidden: Tensor) -> Tensor:
    start = max(0, hidden.shape[1] - count())
    return torch.cat([hidden[:, :start], edit(hidden[:, start:])], dim=1) if start < hidden.shape[1] else hidden
