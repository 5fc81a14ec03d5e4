"""Compiled skills at answer time: a different one, or none, on each row of a batch."""

from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache, partial

import torch
from torch import Tensor

from agentmem_compilers.models.llm.decoder import Decoder
from agentmem_compilers.models.request import Hook, LayerEdits, SkillUse
from agentmem_compilers.skill.reader import ProjectedMemory, Reader, role_vector
from agentmem_stores.artifact import Array

ProjectedByLayer = dict[int, ProjectedMemory]
_ROLES_KEPT = 256


class SkillHooks:
    def __init__(self, decoder: Decoder, reader: Reader) -> None:
        self._reader = reader
        self._role = lru_cache(_ROLES_KEPT)(partial(role_vector, decoder))

    @torch.no_grad()
    def hook(self, memory: Array, system: str) -> Hook:
        """Make the hook for one memory. Its keys and values are computed here once, not at every token."""
        role = self._role(system)
        projected = self._reader.prepare(torch.tensor(memory)[None], role[None])
        return Hook(self, projected, SkillUse(self._reader.id, memory, role))

    def for_role(self, state: ProjectedByLayer, instruction: str) -> ProjectedByLayer:
        """All roles of a team share the memory's keys and values, and differ in the role vector alone."""
        role, layers = self._role(instruction)[None], self._reader.by_layer
        return {layer: replace(projected, role=layers[layer].role_input(role)) for layer, projected in state.items()}

    def edits(self, states: Sequence[ProjectedByLayer | None]) -> LayerEdits:
        layers = next(state for state in states if state)
        return self._reader.edits(
            {layer: _stack([state[layer] if state else None for state in states]) for layer in layers}
        )


def _stack(rows: Sequence[ProjectedMemory | None]) -> ProjectedMemory:
    """Join the rows into one batch. A row with no skill gets zeros, which add nothing to its hidden states."""
    example = next(row for row in rows if row)

    def part(name: str) -> Tensor:
        return torch.cat([getattr(row, name) if row else torch.zeros_like(getattr(example, name)) for row in rows])

    return ProjectedMemory(part("keys"), part("values"), part("role"))
