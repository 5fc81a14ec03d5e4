"""The one cache that a latent team's roles all write to."""

from collections.abc import Sequence

import torch
from torch import Tensor

from agentmem_compilers.models.decoder import Decoder
from agentmem_compilers.models.kv import BatchCache, Past


class TeamCache(BatchCache):
    """Each role's prompts are padded on the left, so rows have holes, and a window must count positions, not columns.

    `blind` are spans of columns that see nothing before their own start: a hierarchical team's specialists.
    """

    def __init__(self, pasts: Sequence[Past], decoder: Decoder, reserve: int, blind: Sequence[range] = ()) -> None:
        super().__init__(pasts, decoder.device, reserve)
        self._dtype, self._blind = decoder.dtype, blind
        config = decoder.model.config.get_text_config()
        self._kinds = set(getattr(config, "layer_types", None) or ())
        is_sliding = "sliding_attention" in self._kinds or not self._kinds
        self._window: int | None = getattr(config, "sliding_window", None) if is_sliding else None

    def attention(self, count: int) -> Tensor | dict[str, Tensor]:
        width = self.mask.shape[1]
        blind = [span for span in self._blind if span.start < width and span.stop > width - count]
        if not (blind or self._window):
            return self.mask
        columns = torch.arange(width, device=self.mask.device)
        new, first = columns[-count:], columns.new_zeros(count)
        for span in blind:
            first = first.masked_fill((new >= span.start) & (new < span.stop), span.start)
        seen = self.mask[:, None] & (columns >= first[:, None]) & (columns <= new[:, None])  # [B, count, width]
        if not self._window:
            return self._additive(seen)
        positions = self.mask.cumsum(dim=1)
        near = self._additive(seen & (positions[:, -count:, None] - positions[:, None] < self._window))
        return {"sliding_attention": near, "full_attention": self._additive(seen)} if self._kinds else near

    def _additive(self, seen: Tensor) -> Tensor:
        return torch.zeros_like(seen, dtype=self._dtype).masked_fill(~seen, torch.finfo(self._dtype).min)[:, None]
