"""The forms that a skill may take within a number of bytes, and the choice among them."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from agentmem_stores.errors import InputError
from agentmem_stores.skill_file import MEMORY_WIDTH, SLOTS

_MANIFEST_BYTES, _TENSOR_ENTRY_BYTES = 1_300, 130
_MORE_SLOTS = 4 * SLOTS
_RANKS = (8, 4, 2, 1)
_ATTENTION_OUTPUT = re.compile(r"\d+\.\w*att\w*\.(o_proj|out_proj|c_proj|dense)")
_MOST_NARROW_LAYERS = 4
_AS_WELL = {"score": 0.02, "fidelity": 0.05}


@dataclass(frozen=True)
class Size:
    """A memory of so many `slots`, or else a LoRA of this `rank`, on these `modules` or on every linear layer."""

    slots: int = 0
    rank: int = 0
    modules: tuple[str, ...] = ()

    def __str__(self) -> str:
        return f"rank-{self.rank} LoRA" if self.rank else f"{self.slots} slots"


def sizes_within(
    max_bytes: int, key_width: int, linear_shapes: Mapping[str, tuple[int, int]], form: str = "auto"
) -> list[Size]:
    """Smallest first: the usual memory, one with more slots, and a LoRA. The form `lora` has only the last."""
    room = max_bytes - _MANIFEST_BYTES - 2 * key_width
    loras = [Size(rank=rank) for rank in _RANKS if linear_shapes and _lora_bytes(rank, linear_shapes.values()) <= room]
    if form == "lora":
        return loras[:1] or [_narrow_lora(room, linear_shapes)]
    slots = room // (MEMORY_WIDTH + 2)
    sizes = [Size(min(slots, SLOTS))]
    if slots >= 2 * SLOTS:
        sizes.append(Size(min(slots, _MORE_SLOTS) // SLOTS * SLOTS))
    return sizes + loras[:1]


def _narrow_lora(room: int, linear_shapes: Mapping[str, tuple[int, int]]) -> Size:
    """Rank 1 on the attention outputs of as many layers as fit, spread over the upper half as the reader's are."""
    outputs = [name for name in linear_shapes if _ATTENTION_OUTPUT.fullmatch(name)]
    for count in range(min(_MOST_NARROW_LAYERS, len(outputs)), 0, -1):
        names = dict.fromkeys(outputs[len(outputs) * (count + place) // (2 * count)] for place in range(count))
        if _lora_bytes(1, [linear_shapes[name] for name in names]) <= room:
            return Size(rank=1, modules=tuple(names))
    raise InputError("no LoRA for this model fits in --max-bytes; raise it, or drop --form lora")


def _lora_bytes(rank: int, shapes: Iterable[tuple[int, int]]) -> int:
    return sum(2 * (_TENSOR_ENTRY_BYTES + rank * sum(shape)) for shape in shapes)


def smallest_as_good(measured: Sequence[Mapping[str, Any]]) -> int:
    """Which of the forms to keep, from their held-out figures, smallest first.

    Only an agent has a `score`. It decides first, and fidelity then decides among the forms that it leaves.
    """
    places = list(range(len(measured)))
    for name, margin in _AS_WELL.items():
        best = max(measured[place].get(name) or 0 for place in places)
        places = [place for place in places if (measured[place].get(name) or 0) >= best - margin]
    return places[0]


def leaves_no_room(measured: Mapping[str, Any]) -> bool:
    """Whether even a perfect larger form would not be chosen over this one."""
    return smallest_as_good([measured, {name: 1.0 for name in _AS_WELL if measured.get(name) is not None}]) == 0
