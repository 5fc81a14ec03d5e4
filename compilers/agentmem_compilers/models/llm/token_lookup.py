"""From input embeddings back to their tokens, for models such as Gemma 4 whose layers look tokens up again."""

import torch
from torch import Tensor, nn

_COMPARED_VALUES, _ROWS_AT_ONCE = 8, 8192


class TokenLookup:
    """Matches the exact bits of an embedding's first values. The model's own lookup scans its table for each token."""

    @torch.no_grad()
    def __init__(self, embeddings: nn.Embedding, unknown: int) -> None:
        tokens = torch.arange(len(embeddings.weight), device=embeddings.weight.device)
        self._hashes, self._tokens = torch.cat([_hash(embeddings(part)) for part in tokens.split(_ROWS_AT_ONCE)]).sort()
        self._unknown = unknown

    def __call__(self, embedded: Tensor) -> Tensor:
        """Turn embeddings [B, T, D] into tokens [B, T]. A soft token becomes the unknown token."""
        hashes = _hash(embedded.detach().to(self._hashes.device))
        indices = torch.searchsorted(self._hashes, hashes).clamp(max=len(self._hashes) - 1)
        return torch.where(self._hashes[indices] == hashes, self._tokens[indices], self._unknown)


def _hash(embedded: Tensor) -> Tensor:
    """Hash embeddings [..., D] to integers [...], with a polynomial that wraps around on overflow."""
    hashes = embedded.new_zeros(embedded.shape[:-1], dtype=torch.long)
    for bits in embedded[..., :_COMPARED_VALUES].float().contiguous().view(torch.int32).unbind(-1):
        hashes = hashes * 1_000_003 + (bits >> 13)  # the lower bits of a 16-bit float are zero
    return hashes
