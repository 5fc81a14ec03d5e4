"""The one cache that a latent team's roles all write to."""

from collections.abc import Sequence

from torch import Tensor

from agentmem_compilers.models.llm.decoder import Decoder
from agentmem_compilers.models.llm.kv import BatchCache, Past


class TeamCache(BatchCache):
    """A KV cache whose rows have gaps, because each role's prompts are padded on the left.

    A sliding window must therefore count positions, not columns. `isolated` are the spans of columns that attend to
    nothing before their start: those of a hierarchical team's specialists.
    """

    def __init__(self, pasts: Sequence[Past], decoder: Decoder, reserve: int, isolated: Sequence[range] = ()) -> None:
        super().__init__(pasts, decoder.device, reserve)
        self._window, self._isolated = decoder.window, isolated

    def attention(self, count: int) -> Tensor | dict[str, Tensor]:
        if self._window.size or self._isolated_among(count):
            return self._window.masks(self.seen(count), self.ages(count))
        return self.mask

    def seen(self, count: int) -> Tensor:
        seen, first = super().seen(count), self.mask.shape[1] - count
        for span in self._isolated_among(count):
            seen[:, max(0, span.start - first) : span.stop - first, : span.start] = False
        return seen

    def view(self, row: int) -> Past:
        """Return a copy of the row without its gaps."""
        columns = self.mask[row].nonzero()[:, 0]
        return [
            (keys[row][:, columns.to(keys.device)], values[row][:, columns.to(keys.device)])
            for keys, values in self.kv_buffers()
        ]

    def _isolated_among(self, count: int) -> list[range]:
        width = self.mask.shape[1]
        return [span for span in self._isolated if span.start < width and span.stop > width - count]
