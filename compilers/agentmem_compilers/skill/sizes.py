"""The forms that a skill may take within a number of bytes, and the choice among them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from agentmem_stores.skill_file import MEMORY_WIDTH, SLOTS

_MANIFEST_BYTES, _TENSOR_ENTRY_BYTES = 1_300, 130
_MORE_SLOTS = 4 * SLOTS
_RANKS = (8, 4, 2, 1)
_AS_WELL = {"score": 0.02, "fidelity": 0.05}


@dataclass(frozen=True)
class Size:
    """A memory of so many `slots`, or else a LoRA of this `rank`."""

    slots: int = 0
    rank: int = 0

    def __str__(self) -> str:
        return f"rank-{self.rank} LoRA" if self.rank else f"{self.slots} slots"


def sizes_within(max_bytes: int, key_width: int, linear_shapes: Mapping[str, tuple[int, int]]) -> list[Size]:
    """Smallest first: the usual memory, one with more slots, and a LoRA."""
    room = max_bytes - _MANIFEST_BYTES - 2 * key_width
    slots = room // (MEMORY_WIDTH + 2)
    sizes = [Size(min(slots, SLOTS))]
    if slots >= 2 * SLOTS:
        sizes.append(Size(min(slots, _MORE_SLOTS) // SLOTS * SLOTS))
    lora_room = room - 2 * _TENSOR_ENTRY_BYTES * len(linear_shapes)
    rank_bytes = 2 * sum(map(sum, linear_shapes.values()))
    return sizes + [Size(rank=rank) for rank in _RANKS if 0 < rank * rank_bytes <= lora_room][:1]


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
