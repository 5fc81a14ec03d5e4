"""A skill's weights, the sizes that they may take within a number of bytes, and the choice among those."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch

from agentmem_compilers.models.llm.decoder import Decoder
from agentmem_compilers.skill.model.lora import new_lora
from agentmem_stores.artifact import Array
from agentmem_stores.errors import InputError
from agentmem_stores.skill_file import MEMORY_WIDTH, SLOTS, dequantize, quantize

_START_SCALE = 0.5
_COPY_NOISE = 0.5
_MANIFEST_BYTES = 1_300
_TENSOR_ENTRY_BYTES = 130
_MORE_SLOTS = 4 * SLOTS
_RANKS = (8, 4, 2, 1)
_ATTENTION_OUTPUT = re.compile(r"\d+\.\w*att\w*\.(o_proj|out_proj|c_proj|dense)")
_MOST_NARROW_LAYERS = 4
_MARGINS = {"score": 0.02, "fidelity": 0.05}  # a size within these of the best does as well


@dataclass(frozen=True)
class Size:
    """A memory of so many `slots`, or else a LoRA of this `rank`, on these `modules` or on every linear layer."""

    slots: int = 0
    rank: int = 0
    modules: tuple[str, ...] = ()

    def __str__(self) -> str:
        return f"rank-{self.rank} LoRA" if self.rank else f"{self.slots} slots"


@dataclass(frozen=True)
class SkillWeights:
    """What training makes: a memory, or else a `lora` beside a memory of no slots."""

    memory: Array  # [S, M]
    lora: Mapping[str, Array] = field(default_factory=dict)

    @classmethod
    def initial(cls, decoder: Decoder, size: Size, seed: int) -> "SkillWeights":
        lora = new_lora(decoder, size.rank, seed, size.modules) if size.rank else {}
        return cls(_random_memory(size.slots, seed), lora)

    @classmethod
    def empty(cls, slots: int) -> "SkillWeights":
        """A memory of zeros, which changes no reply."""
        return cls(np.zeros((slots, MEMORY_WIDTH), np.float32))

    @property
    def size(self) -> Size:
        ranks = [len(matrix) for name, matrix in self.lora.items() if name.endswith(".down")]
        return Size(len(self.memory), max(ranks, default=0))

    def with_more_slots(self, slots: int, seed: int) -> "SkillWeights":
        """Grow the memory by repeating its slots.

        Exact copies give the same output, so training continues from there. The noise lets the copies diverge.
        """
        copies = np.tile(self.memory, (slots // len(self.memory), 1))
        return SkillWeights(copies + _COPY_NOISE * _random_memory(slots, seed))

    def as_stored(self) -> "SkillWeights":
        """Round the memory, so that it is measured exactly as the file will hold it. A trained LoRA already is."""
        return replace(self, memory=dequantize(*quantize(self.memory)))


def _random_memory(slots: int, seed: int) -> Array:
    return (torch.randn(slots, MEMORY_WIDTH, generator=torch.Generator().manual_seed(seed)) * _START_SCALE).numpy()


def sizes_within(
    max_bytes: int, key_width: int, linear_shapes: Mapping[str, tuple[int, int]], form: str = "auto"
) -> list[Size]:
    """List the sizes that fit, smallest first: the usual memory, one with more slots, and a LoRA.

    The form `lora` has only the last.
    """
    budget = max_bytes - _MANIFEST_BYTES - 2 * key_width
    loras = [
        Size(rank=rank) for rank in _RANKS if linear_shapes and _lora_bytes(rank, linear_shapes.values()) <= budget
    ]
    if form == "lora":
        return loras[:1] or [_narrow_lora(budget, linear_shapes)]
    slots = budget // (MEMORY_WIDTH + 2)
    sizes = [Size(min(slots, SLOTS))]
    if slots >= 2 * SLOTS:
        sizes.append(Size(min(slots, _MORE_SLOTS) // SLOTS * SLOTS))
    return sizes + loras[:1]


def _narrow_lora(budget: int, linear_shapes: Mapping[str, tuple[int, int]]) -> Size:
    """Fit a rank-1 LoRA on as many attention outputs as the budget allows, spread over the upper half of the layers."""
    outputs = [name for name in linear_shapes if _ATTENTION_OUTPUT.fullmatch(name)]
    for count in range(min(_MOST_NARROW_LAYERS, len(outputs)), 0, -1):
        names = dict.fromkeys(outputs[len(outputs) * (count + index) // (2 * count)] for index in range(count))
        if _lora_bytes(1, [linear_shapes[name] for name in names]) <= budget:
            return Size(rank=1, modules=tuple(names))
    raise InputError("no LoRA for this model fits in --max-bytes; raise it, or drop --form lora")


def _lora_bytes(rank: int, shapes: Iterable[tuple[int, int]]) -> int:
    return sum(2 * (_TENSOR_ENTRY_BYTES + rank * sum(shape)) for shape in shapes)


def smallest_as_good(measured: Sequence[Mapping[str, Any]]) -> int:
    """Return the index of the smallest size that does about as well as the best. `measured` is ordered by size.

    Only an agent has a `score`. It is compared first, and fidelity then decides among the sizes that remain.
    """
    indices = list(range(len(measured)))
    for name, margin in _MARGINS.items():
        best = max(measured[index].get(name) or 0 for index in indices)
        indices = [index for index in indices if (measured[index].get(name) or 0) >= best - margin]
    return indices[0]


def is_unbeatable(measured: Mapping[str, Any]) -> bool:
    """Whether even a perfect larger size would not be chosen over this one."""
    return smallest_as_good([measured, {name: 1.0 for name in _MARGINS if measured.get(name) is not None}]) == 0
