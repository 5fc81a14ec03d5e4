"""What every local decoding loop shares: choosing a step's tokens, and the edits that memories make."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial

import torch
from torch import Tensor

from agentmem_compilers.models.decoding.grammar import Grammar
from agentmem_compilers.models.decoding.sampling import Sampler
from agentmem_compilers.models.generator import Decoding
from agentmem_compilers.models.llm.decoder import Decoder, Prompt
from agentmem_compilers.models.request import LayerEdits


@dataclass(frozen=True)
class DecodedStep:
    """One new token for each row that is still writing, and the logits [B, V] that chose them.

    The caller can stop a row by adding it to `ended`.
    """

    rows: list[int]
    tokens: list[int]
    logits: Tensor
    ended: set[int] = field(default_factory=set)


class TokenChooser:
    """The sampler and the grammar of a batch. `limits` has the most tokens that each row may write."""

    def __init__(self, decoder: Decoder, prompts: Sequence[Prompt], decoding: Decoding) -> None:
        self.limits = [min(decoding.max_new_tokens, decoder.context - len(prompt.tokens)) for prompt in prompts]
        self._sampler, toolsets = Sampler(decoding, [p.tokens for p in prompts]), [p.toolset for p in prompts]
        self.grammar = Grammar(decoder, decoding.schema, toolsets) if decoding.schema or any(toolsets) else None

    def choose(self, logits: Tensor, rows: Sequence[int]) -> Tensor:
        """Choose tokens [B] from the logits [B, V] of these rows."""
        if not self.grammar:
            return self._sampler.choose(logits, rows)
        chosen = self._sampler.choose(self.grammar.restrict(logits, rows), rows)
        self.grammar.advance(chosen.tolist(), rows)
        return chosen


def compacted_order(kept: list[int]) -> list[int]:
    """Order the kept rows so that the last ones fill the gaps left by dropped rows, and no other row's cache moves."""
    kept_set, movers = set(kept), [row for row in kept if row >= len(kept)]
    return [index if index in kept_set else movers.pop() for index in range(len(kept))]


def edits_of(prompts: Sequence[Prompt], rows: int = 0) -> list[LayerEdits]:
    """The layer edits that the prompts' hooks make to a batch, which may be padded to `rows` rows."""
    states = [{hook.source: hook.state for hook in prompt.hooks} for prompt in prompts] + [{}] * (rows - len(prompts))
    sources = dict.fromkeys(source for row in states for source in row)
    return [source.edits([row.get(source) for row in states]) for source in sources]


def at_last_token(edits: Sequence[LayerEdits], count: Callable[[], int] = lambda: 1) -> list[LayerEdits]:
    """The same edits, on only the last `count()` columns of each pass."""
    return [{layer: partial(_edit_last, edit, count) for layer, edit in by_layer.items()} for by_layer in edits]


def _edit_last(edit: Callable[[Tensor], Tensor], count: Callable[[], int], hidden: Tensor) -> Tensor:
    start = max(0, hidden.shape[1] - count())
    return torch.cat([hidden[:, :start], edit(hidden[:, start:])], dim=1) if start < hidden.shape[1] else hidden
