"""The reader: cross-attention from a frozen model's hidden states to a skill's memory. All skills share one.

At answer time, its hooks give each row of a batch a different skill, or none.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache, partial

import numpy as np
import torch
from torch import Tensor, nn

from agentmem_compilers.models.llm.decoder import Decoder
from agentmem_compilers.models.request import Hook, LayerEdits, RowEdit, SkillUse
from agentmem_stores.artifact import Array, Artifact
from agentmem_stores.errors import ArtifactError
from agentmem_stores.skill_file import MEMORY_WIDTH, reader_id

HEADS = 4
_OUTPUT_GAIN = 0.25
_ROLE_GAIN = 0.1
_ROLES_KEPT = 256


@dataclass(frozen=True)
class ProjectedMemory:
    """One reader layer's keys, values and role input for a batch. They do not depend on the tokens of a reply."""

    keys: Tensor  # [B, H, S, E]
    values: Tensor  # [B, H, S, E]
    role: Tensor  # [B, 1, D]


ProjectedByLayer = dict[int, ProjectedMemory]


class ReaderLayer(nn.Module):
    def __init__(self, weights: Mapping[str, Tensor]) -> None:
        super().__init__()
        self.role_gain = nn.Parameter(weights["role_gain"])  # [D]
        self.query = nn.Parameter(weights["query"])  # [D, H, E]
        self.key = nn.Parameter(weights["key"])  # [M, H, E]
        self.value = nn.Parameter(weights["value"])  # [M, H, E]
        self.gate = nn.Parameter(weights["gate"])  # [H * E, 1]
        self.output = nn.Parameter(weights["output"])  # [H * E, D]

    def prepare(self, memory: Tensor, role: Tensor) -> ProjectedMemory:
        """`memory` is [B, S, M] and `role` is [B, D]."""
        memory = memory.to(self.key.device)
        keys, values = (torch.einsum("bsm,mhe->bhse", memory, weight) for weight in (self.key, self.value))
        return ProjectedMemory(keys, values, self.role_input(role))

    def role_input(self, role: Tensor) -> Tensor:
        return (role.to(self.key.device) * self.role_gain)[:, None]

    def forward(self, projected: ProjectedMemory, hidden: Tensor) -> Tensor:
        """Add what `hidden` [B, T, D] reads from the memory. A memory of zeros adds exactly nothing."""
        states = hidden.to(self.query.device, torch.float32)
        rms = (states.square().mean(dim=-1, keepdim=True) + 1e-12).sqrt()  # [B, T, 1]
        queries = ((states / rms + projected.role) @ self.query.flatten(1)).unflatten(-1, self.query.shape[1:])
        scores = queries.transpose(1, 2) @ projected.keys.mT / math.sqrt(queries.shape[-1])  # [B, H, T, S]
        read = (scores.softmax(dim=-1) @ projected.values).transpose(1, 2).flatten(2)  # [B, T, H * E]
        added: Tensor = torch.sigmoid(read @ self.gate) * rms * (read @ self.output)  # [B, T, D]
        return hidden + added.to(hidden)


class Reader(nn.Module):
    """The reader's tensors are named LAYER.PART, after the model's layer whose input they edit."""

    def __init__(self, tensors: Mapping[str, Array], decoder: Decoder, id: str = "") -> None:
        super().__init__()
        self.id = id
        self.by_layer: dict[int, ReaderLayer] = {}
        for layer in sorted({int(name.partition(".")[0]) for name in tensors}):
            arrays = {name.partition(".")[2]: array for name, array in tensors.items() if name.startswith(f"{layer}.")}
            module = ReaderLayer({part: torch.tensor(array, dtype=torch.float32) for part, array in arrays.items()})
            self.by_layer[layer] = module.to(decoder.layer_device(layer))
            self.add_module(str(layer), module)
        self.first_layer = min(self.by_layer) if decoder.abilities.layer_skipping else 0  # where training resumes
        self.requires_grad_(False)

    def prepare(self, memory: Tensor, role: Tensor) -> ProjectedByLayer:
        return {layer: module.prepare(memory, role) for layer, module in self.by_layer.items()}

    def edits(self, projected: Mapping[int, ProjectedMemory]) -> LayerEdits:
        return {layer: RowEdit(module, projected[layer]) for layer, module in self.by_layer.items()}

    def round_as_stored(self) -> None:
        """Round the weights to fp16, so that they are measured exactly as the file will hold them."""
        for parameter in self.parameters():
            parameter.copy_(parameter.half())

    def export(self) -> dict[str, Array]:
        return {name: value.cpu().half().numpy() for name, value in self.state_dict().items()}


def load_reader(artifact: Artifact, decoder: Decoder) -> Reader:
    """Load a stored reader. A model of another shape is refused, even with --allow-model-mismatch."""
    for name, tensor in artifact.tensors.items():
        layer, _, part = name.partition(".")
        if int(layer) >= len(decoder.layers) or (part == "query" and len(tensor) != decoder.width):
            raise ArtifactError(f"{artifact.path} does not fit the width and depth of {decoder.identity.name}")
    return Reader(artifact.tensors, decoder, reader_id(artifact))


def reader_layers(depth: int) -> list[int]:
    """Choose four layers in the upper half. The lower half never sees the memory, so training runs it only once."""
    return sorted({depth * eighths // 8 for eighths in (4, 5, 6, 7)})


def random_reader(width: int, layers: Sequence[int]) -> dict[str, Array]:
    """Make the default reader. It is the same on every machine, so a skill file works in any library for its model."""
    random = np.random.RandomState(0)  # the one NumPy generator whose stream is frozen across versions
    per_head = (HEADS, MEMORY_WIDTH // HEADS)
    tensors: dict[str, Array] = {}
    for layer in layers:
        for part, shape, gain in (
            ("query", (width, *per_head), 1.0),
            ("key", (MEMORY_WIDTH, *per_head), 1.0),
            ("value", (MEMORY_WIDTH, *per_head), 1.0),
            ("gate", (MEMORY_WIDTH, 1), 1.0),
            ("output", (MEMORY_WIDTH, width), _OUTPUT_GAIN),
        ):
            tensors[f"{layer}.{part}"] = (random.standard_normal(shape) * gain / math.sqrt(shape[0])).astype(np.float16)
        tensors[f"{layer}.role_gain"] = np.full(width, _ROLE_GAIN, np.float16)
    return tensors


def role_vector(decoder: Decoder, system: str) -> Tensor:
    """[D]: the system instruction's mean token embedding, less the vocabulary's mean, at unit RMS."""
    if not (tokens := decoder.chat.encode_text(system)):
        return torch.zeros(decoder.width, device=decoder.device)
    table = decoder.embeddings.weight  # [V, D]
    centred = table[tokens].float().mean(dim=0) - table[:: max(1, len(table) // 1024)].float().mean(dim=0)
    return nn.functional.rms_norm(centred, centred.shape, eps=1e-12)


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
