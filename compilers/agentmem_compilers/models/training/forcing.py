"""Teacher forcing: running a model over replies that are given to it.

Rows run as trees of tokens. So whatever they start with runs once, such as a system prompt or a conversation's earlier
turns, and little is padded.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from itertools import accumulate
from typing import Self

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from agentmem_compilers.models.device import activation_budget, layer_activation_bytes
from agentmem_compilers.models.llm.chat import shared_length
from agentmem_compilers.models.llm.decoder import Decoder, Prompt
from agentmem_compilers.models.llm.tree import TokenTree, run_trees

_TREE_TOKENS = 1536  # attention over a tree costs the square of its size, whatever its shape
_GPU_PASS_TOKENS = 8192
_MOST_PADDING = 0.2  # of a pass
_LAYERS_IN_BUDGET = 8  # a pass is small enough that the budget would hold it for so many layers

Applying = Callable[[], AbstractContextManager[None]]


@dataclass(frozen=True)
class Forced:
    """`soft_tokens` [S, D] take the place of the prompt's tokens from `soft_start` on."""

    prompt: list[int]
    reply: list[int]
    soft_tokens: Tensor | None = None
    soft_start: int = 0

    @classmethod
    def after(cls, prompt: Prompt, reply: list[int]) -> Self:
        return cls(prompt.tokens, reply, prompt.soft_tokens, prompt.soft_start)


def reply_states(decoder: Decoder, rows: Sequence[Forced], applying: Applying = nullcontext) -> tuple[Tensor, Tensor]:
    """The final hidden states [R, D] that predict each reply token, row after row, and those tokens [R].

    Activations that would not fit are not kept, but computed again for the backward pass. So weights that will be off
    the model by then are put on it by `applying`.
    """
    inputs, soft_tokens = _inputs_of(rows)
    trees, earlier, offset = [TokenTree()], list[int](), 0
    places: list[list[int]] = [[] for _ in rows]
    for number in sorted(range(len(rows)), key=inputs.__getitem__):
        row, size = inputs[number], len(trees[-1].tokens)
        shared = shared_length(earlier, row)
        is_full = size + len(row) - shared > max(_TREE_TOKENS, 2 * len(row))
        if is_full or (shared < len(earlier) and not decoder.abilities.branching):
            trees.append(TokenTree())
            offset, shared = offset + size, 0
        trees[-1].add(row, shared)
        places[number] = [offset + index for index in trees[-1].path[len(rows[number].prompt) - 1 :]]
        earlier = row
    passes = _passes(decoder, trees)
    with _within_budget(decoder, sum(map(_padded_tokens, passes)), applying):
        hidden = torch.cat([run_trees(decoder, together, soft_tokens) for together in passes])
    states = hidden[[place for row in places for place in row]]
    return states, torch.tensor([token for row in rows for token in row.reply], device=decoder.device)


def _passes(decoder: Decoder, trees: Sequence[TokenTree]) -> list[list[TokenTree]]:
    """A GPU takes several trees at once, since it runs one tree's kernels faster than Python launches them."""
    if decoder.device.type != "cuda":
        return [[tree] for tree in trees]
    fitting = activation_budget(decoder.device) / layer_activation_bytes(decoder.config, decoder.dtype)
    room = min(_GPU_PASS_TOKENS, fitting / _LAYERS_IN_BUDGET)
    passes = [[trees[0]]]
    for tree in trees[1:]:
        together = [*passes[-1], tree]
        tokens = sum(len(member.tokens) for member in together)
        if _padded_tokens(together) <= min(room, tokens / (1 - _MOST_PADDING)):
            passes[-1] = together
        else:
            passes.append([tree])
    return passes


def _padded_tokens(trees: Sequence[TokenTree]) -> int:
    return len(trees) * max(len(tree.tokens) for tree in trees)


def _inputs_of(rows: Sequence[Forced]) -> tuple[list[list[int]], Tensor | None]:
    """Return the tokens that the model reads of each row, and the soft tokens [S, D] that negative ones stand for."""
    distinct = {id(row.soft_tokens): row.soft_tokens for row in rows if row.soft_tokens is not None}
    lengths = [len(soft_tokens) for soft_tokens in distinct.values()]
    firsts = dict(zip(distinct, accumulate(lengths, initial=-sum(lengths)), strict=False))
    inputs = [row.prompt + row.reply[:-1] for row in rows]
    for row, tokens in zip(rows, inputs, strict=True):
        if row.soft_tokens is not None:
            first, count = firsts[id(row.soft_tokens)], len(row.soft_tokens)
            tokens[row.soft_start : row.soft_start + count] = range(first, first + count)
    return inputs, torch.cat([*distinct.values()]) if distinct else None


def recomputed_layers(decoder: Decoder, tokens: int, budget: float) -> int:
    """Count the layers whose activations for so many tokens do not fit a budget of bytes."""
    fitting = budget // (tokens * layer_activation_bytes(decoder.config, decoder.dtype))
    return max(0, len(decoder.layers) - int(fitting))


@contextmanager
def _within_budget(decoder: Decoder, tokens: int, applying: Applying) -> Iterator[None]:
    count = recomputed_layers(decoder, tokens, activation_budget(decoder.device)) if torch.is_grad_enabled() else 0
    forwards = {layer: layer.forward for layer in list(decoder.layers)[:count]}
    for layer, forward in forwards.items():
        layer.forward = partial(
            checkpoint, forward, use_reentrant=False, context_fn=lambda: (nullcontext(), applying())
        )
    try:
        with applying():
            yield
    finally:
        for layer, forward in forwards.items():
            layer.forward = forward
