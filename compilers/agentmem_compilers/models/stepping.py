"""What every local decoding loop shares: choosing a step's tokens, and the edits that memories make."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial

import torch
from torch import Tensor

from agentmem_compilers.models.decoder import Decoder, Prompt
from agentmem_compilers.models.grammar import Grammar
from agentmem_compilers.models.memory import LayerEdits
from agentmem_compilers.models.sampling import Sampler
from agentmem_compilers.models.writer import Decoding


@dataclass(frozen=True)
class DecodedStep:
    """One new token for each row that is still writing, and the logits [B, V] that chose them.

    A row that the caller adds to `ended` writes no more.
    """

    rows: list[int]
    tokens: list[int]
    logits: Tensor
    ended: set[int] = field(default_factory=set)


class TokenChooser:
    """The sampler and the grammar of some prompts. `limits` has the most tokens that each may write."""

    def __init__(self, decoder: Decoder, prompts: Sequence[Prompt], decoding: Decoding) -> None:
        self.limits = [min(decoding.max_new_tokens, decoder.context - len(prompt.tokens)) for prompt in prompts]
        self._sampler, toolsets = Sampler(decoding, [p.tokens for p in prompts]), [p.toolset for p in prompts]
        self.grammar = Grammar(decoder, decoding.schema, toolsets) if decoding.schema or any(toolsets) else None

    def choose(self, logits: Tensor, rows: Sequence[int]) -> Tensor:
        """Logits [B, V] of these rows to tokens [B]."""
        if not self.grammar:
            return self._sampler.choose(logits, rows)
        chosen = self._sampler.choose(self.grammar.restrict(logits, rows), rows)
        self.grammar.advance(chosen.tolist(), rows)
        return chosen


def filling_gaps(going: list[int]) -> list[int]:
    """The same rows, with the last ones in the places of those that left, so that the others' caches stay put."""
    staying, late = set(going), [row for row in going if row >= len(going)]
    return [place if place in staying else late.pop() for place in range(len(going))]


def edits_of(prompts: Sequence[Prompt], rows: int = 0) -> list[LayerEdits]:
    """What the prompts' hooks do to a batch, which may have more `rows`."""
    states = [{hook.source: hook.state for hook in prompt.hooks} for prompt in prompts] + [{}] * (rows - len(prompts))
    sources = dict.fromkeys(source for row in states for source in row)
    return [source.edits([row.get(source) for row in states]) for source in sources]


def at_last_token(edits: Sequence[LayerEdits], count: Callable[[], int] = lambda: 1) -> list[LayerEdits]:
    """The same edits, on only the last `count()` columns of each pass."""
    return [{layer: partial(_edit_last, edit, count) for layer, edit in by_layer.items()} for by_layer in edits]


def _edit_last(edit: Callable[[Tensor], Tensor], count: Callable[[], int], hidden: Tensor) -> Tensor:
    start = max(0, hidden.shape[1] - count())
    return torch.cat([hidden[:, :start], edit(hidden[:, start:])], dim=1) if start < hidden.shape[1] else hidden
