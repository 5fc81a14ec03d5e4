"""The one cache that a latent team's roles all write to."""

from collections.abc import Sequence

from torch import Tensor

from agentmem_compilers.models.decoder import Decoder
from agentmem_compilers.models.kv import BatchCache, Past


class TeamCache(BatchCache):
    """Each role's prompts are padded on the left, so rows have holes, and a window must count positions, not columns.

    `blind` are spans of columns that see nothing before their own start: a hierarchical team's specialists.
    """

    def __init__(self, pasts: Sequence[Past], decoder: Decoder, reserve: int, blind: Sequence[range] = ()) -> None:
        super().__init__(pasts, decoder.device, reserve)
        self._window, self._blind = decoder.window, blind

    def attention(self, count: int) -> Tensor | dict[str, Tensor]:
        if self._window.size or self._blind_among(count):
            return self._window.masks(self.seen(count), self.ages(count))
        return self.mask

    def seen(self, count: int) -> Tensor:
        seen, first = super().seen(count), self.mask.shape[1] - count
        for span in self._blind_among(count):
            seen[:, max(0, span.start - first) : span.stop - first, : span.start] = False
        return seen

    def view(self, row: int) -> Past:
        """A copy without the row's holes."""
        columns = self.mask[row].nonzero()[:, 0]
        return [
            (keys[row][:, columns.to(keys.device)], values[row][:, columns.to(keys.device)])
            for keys, values in self.rooms()
        ]

    def _blind_among(self, count: int) -> list[range]:
        width = self.mask.shape[1]
        return [span for span in self._blind if span.start < width and span.stop > width - count]
