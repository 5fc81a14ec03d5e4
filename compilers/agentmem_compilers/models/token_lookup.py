"""From input embeddings back to their tokens, for models such as Gemma 4 whose layers look tokens up again."""

import torch
from torch import Tensor, nn

_COMPARED_VALUES, _ROWS_AT_ONCE = 8, 8192


class TokenLookup:
    """By the exact bits of an embedding's first values. The model's own way compares whole tables for each token."""

    @torch.no_grad()
    def __init__(self, embeddings: nn.Embedding, unknown: int) -> None:
        tokens = torch.arange(len(embeddings.weight), device=embeddings.weight.device)
        self._marks, self._tokens = torch.cat([_mark(embeddings(part)) for part in tokens.split(_ROWS_AT_ONCE)]).sort()
        self._unknown = unknown

    def __call__(self, embedded: Tensor) -> Tensor:
        """[B, T, D] to [B, T]. A soft token becomes the unknown token."""
        marks = _mark(embedded.detach().to(self._marks.device))
        places = torch.searchsorted(self._marks, marks).clamp(max=len(self._marks) - 1)
        return torch.where(self._marks[places] == marks, self._tokens[places], self._unknown)


def _mark(embedded: Tensor) -> Tensor:
    """[..., D] to one integer [...]: a polynomial hash, which wraps around."""
    marks = embedded.new_zeros(embedded.shape[:-1], dtype=torch.long)
    for bits in embedded[..., :_COMPARED_VALUES].float().contiguous().view(torch.int32).unbind(-1):
        marks = marks * 1_000_003 + (bits >> 13)  # the lower bits of a 16-bit float are zero
    return marks
