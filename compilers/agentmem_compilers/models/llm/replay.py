"""Hidden states from a model whose cache we cannot share or truncate, such as one with recurrent layers."""

from collections.abc import Callable

from torch import Tensor

from agentmem_compilers.models.llm.decoder import Decoder
from agentmem_compilers.models.llm.kv import BatchCache
from agentmem_stores.errors import ModelError


class ReplayDecoder(Decoder):
    """Its cache holds input embeddings, and each run reads all of them again. Edits last for one run only."""

    _new_columns: tuple[Tensor, Tensor] | None = None  # the positions and mask [B, T] of this run's tokens

    def run(self, embedded: Tensor, mask: Tensor, cache: BatchCache) -> Tensor:
        if not self.abilities.hidden_states:
            raise ModelError(f"{self.identity.name} gives no hidden states to train on; it takes text memories only")
        positions = cache.extend(mask)
        stored = cache.layers.update(embedded[:, None], embedded[:, None, :, :1], 0)[0][:, 0]  # [B, W, D]
        # Padding is moved to the end, where no real token sees it even if the model ignores masks.
        order = cache.mask.int().argsort(dim=1, descending=True, stable=True)[:, : int(positions.max()) + 1]
        self._new_columns = positions, mask
        try:
            output = self.body(**self.model_inputs(_columns(stored, order)), use_cache=False)
        finally:
            self._new_columns = None
        return _columns(output.last_hidden_state.to(self.device), positions)

    def _edited(self, edit: Callable[[Tensor], Tensor], hidden: Tensor) -> Tensor:
        """Apply an edit to the new columns only, as would happen with a real cache."""
        if self._new_columns is None:
            return edit(hidden)
        positions, mask = (tensor.to(hidden.device) for tensor in self._new_columns)
        edited = edit(_columns(hidden, positions)).to(hidden)
        return hidden.index_put((mask.nonzero()[:, 0], positions[mask]), edited[mask])


def _columns(states: Tensor, positions: Tensor) -> Tensor:
    """Gather states [B, W, D] at positions [B, T], giving [B, T, D]."""
    return states.gather(1, positions[..., None].expand(-1, -1, states.shape[2]))
