"""Compiled skills at answer time: a different one, or none, on each row of a batch."""

from collections.abc import Sequence

import torch
from torch import Tensor

from agentmem_compilers.models.decoder import Decoder
from agentmem_compilers.models.memory import Hook, LayerEdits
from agentmem_compilers.skill.reader import Reader, Reading, role_vector
from agentmem_stores.artifact import Array

RowReadings = dict[int, Reading]


class SkillHooks:
    def __init__(self, decoder: Decoder, reader: Reader) -> None:
        self._decoder, self._reader = decoder, reader

    @torch.no_grad()
    def hook(self, memory: Array, system: str) -> Hook:
        """The memory's keys and values are computed here, once, not at every token."""
        return Hook(self, self._reader.prepare(torch.tensor(memory)[None], role_vector(self._decoder, system)[None]))

    def edits(self, states: Sequence[RowReadings | None]) -> LayerEdits:
        layers = next(state for state in states if state)
        return self._reader.edits(
            {layer: _stack([state[layer] if state else None for state in states]) for layer in layers}
        )


def _stack(rows: Sequence[Reading | None]) -> Reading:
    """A row with no skill reads zeros, which add nothing."""
    example = next(row for row in rows if row)

    def part(name: str) -> Tensor:
        return torch.cat([getattr(row, name) if row else torch.zeros_like(getattr(example, name)) for row in rows])

    return Reading(part("keys"), part("values"), part("role"))
