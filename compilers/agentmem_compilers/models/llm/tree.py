"""Several rows of tokens as one tree, which runs as a single row. Each token attends to its ancestors alone."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from agentmem_compilers.models.llm.decoder import Decoder


@dataclass
class TokenTree:
    """Tokens in depth-first order. `path` has the indices of the row that was added last.

    A negative token is an index from the end of the soft tokens.
    """

    tokens: list[int] = field(default_factory=list)
    depths: list[int] = field(default_factory=list)
    ends: dict[int, int] = field(default_factory=dict)  # by token, the index after its last descendant
    path: list[int] = field(default_factory=list)

    def add(self, row: Sequence[int], shared: int) -> None:
        """Add a row that starts with `shared` tokens of the one before it."""
        size = len(self.tokens)
        self.ends |= dict.fromkeys(self.path[shared:], size)
        self.path[shared:] = range(size, size + len(row) - shared)
        self.tokens += row[shared:]
        self.depths += range(shared, len(row))


def run_trees(decoder: Decoder, trees: Sequence[TokenTree], soft_tokens: Tensor | None = None) -> Tensor:
    """Return the final hidden states [N, D] of all tokens, tree after tree. `soft_tokens` are [S, D].

    The trees are the rows of one batch. Padding comes last, where no token attends to it.
    """
    size = max(len(tree.tokens) for tree in trees)

    def padded(rows: Iterable[list[int]]) -> Tensor:
        return torch.tensor([row + [0] * (size - len(row)) for row in rows], device=decoder.device)  # [B, T]

    tokens = padded(tree.tokens for tree in trees)
    embedded = decoder.embeddings(tokens.clamp(min=0))  # [B, T, D]
    if soft_tokens is not None:
        embedded = torch.where(tokens[..., None] < 0, soft_tokens.to(embedded)[tokens.clamp(max=0)], embedded)
    masks = positions = None
    if any(tree.ends for tree in trees):
        columns, positions = torch.arange(size, device=decoder.device), padded(tree.depths for tree in trees)
        ends = padded([tree.ends.get(index, size) for index in range(size)] for tree in trees)
        seen = (columns <= columns[:, None]) & (columns[:, None] < ends[:, None])  # [B, T, T]
        depths = positions.int()
        masks = decoder.window.masks(seen, depths[:, :, None] - depths[:, None] if decoder.window.size else depths)
    hidden = decoder.run_uncached(embedded, masks, positions)
    return torch.cat([row[: len(tree.tokens)] for row, tree in zip(hidden, trees, strict=True)])
