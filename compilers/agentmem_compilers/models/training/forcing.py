"""Teacher forcing: running a model over replies that are given to it.

Rows run as trees of tokens. So whatever they start with runs once, such as a system prompt or a conversation's earlier
turns, and nothing is padded.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from agentmem_compilers.models.device import activation_budget, layer_activation_bytes
from agentmem_compilers.models.llm.chat import shared_length
from agentmem_compilers.models.llm.decoder import Decoder
from agentmem_compilers.models.llm.tree import TokenTree

_TREE_TOKENS = 1536  # attention over a tree costs the square of its size, whatever its shape

Applying = Callable[[], AbstractContextManager[None]]


@dataclass(frozen=True)
class Forced:
    prompt: list[int]
    reply: list[int]


def reply_states(decoder: Decoder, rows: Sequence[Forced], applying: Applying | None = None) -> tuple[Tensor, Tensor]:
    """The final hidden states [R, D] that predict each reply token, row after row, and those tokens [R].

    `applying` puts the weights that are trained on the model. With it, activations that would not fit are not kept, but
    computed again for the backward pass.
    """
    inputs = [row.prompt + row.reply[:-1] for row in rows]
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
    with _within_budget(decoder, offset + len(trees[-1].tokens), applying) if applying else nullcontext():
        hidden = torch.cat([tree.run(decoder) for tree in trees])
    states = hidden[[place for row in places for place in row]]
    return states, torch.tensor([token for row in rows for token in row.reply], device=decoder.device)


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
