"""Where a batch lives while a graph decodes it.

A graph has fixed shapes and addresses. So a batch's keys and values move into buffers that outlive it, with rows and
columns rounded up to powers of two.
"""

import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from transformers.cache_utils import Cache, DynamicLayer

from agentmem_compilers.models.kv import BatchCache

_FEWEST_COLUMNS = 512


def rounded(count: int) -> int:
    return 1 << (count - 1).bit_length()


def shape_for(cache: BatchCache) -> tuple[int, int]:
    """The rows and columns that hold a cache and one more token."""
    return rounded(cache.first_rows), max(_FEWEST_COLUMNS, rounded(cache.mask.shape[1] + 1))


def bytes_for(cache: BatchCache) -> int:
    rows, columns = shape_for(cache)
    return rows * columns * sum(part[0, :, 0].nbytes for room in cache.rooms() for part in room)


class _FixedLayer(DynamicLayer):
    def __init__(self, keys: Tensor, values: Tensor, column: Tensor) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.keys, self.values = self._room = keys, values
        self._column, self.is_initialized = column, True

    def update(self, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        keys, values = self._room
        return keys.index_copy_(2, self._column, key_states), values.index_copy_(2, self._column, value_states)


class StepBuffers:
    """Keys and values [rows, H, columns, E] of every layer, which one cache at a time lives in."""

    def __init__(self, like: BatchCache) -> None:
        rows, columns = shape_for(like)
        self.size = bytes_for(like)
        self.rooms = [
            [part.new_zeros(rows, part.shape[1], columns, part.shape[3]) for part in room] for room in like.rooms()
        ]
        self.column = like.mask.new_zeros(1, dtype=torch.long)  # where the step's token goes
        self.positions = like.mask.new_zeros(rows, 1, dtype=torch.long)
        self.seen = like.mask.new_zeros(rows, 1, columns)
        self.ages = like.mask.new_zeros(rows, 1, columns, dtype=torch.long)
        self.layers = Cache(layers=[_FixedLayer(keys, values, self.column) for keys, values in self.rooms])
        self._tenant: Callable[[], BatchCache | None] = lambda: None

    def open_column(self, cache: BatchCache) -> None:
        """Take the cache in, and add the column that a step will fill."""
        self._take_in(cache)
        count, column = cache.mask.shape
        self.column.fill_(column)
        self.positions[:count] = cache.extend(cache.mask.new_ones(count, 1))
        self.seen.zero_()[:count, :, : column + 1] = cache.seen(1)
        self.ages[:count, :, : column + 1] = cache.ages(1)
        cache.expose_all()

    def _take_in(self, cache: BatchCache) -> None:
        if self._holds(cache):
            return
        if (other := self._tenant()) and self._holds(other):
            other.move_to([[torch.empty_like(part) for part in room] for room in other.rooms()])
        # A mask hides what an earlier batch left, unless that overflowed.
        cache.move_to([[part.zero_() for part in room] for room in self.rooms])
        self._tenant = weakref.ref(cache)

    def _holds(self, cache: BatchCache) -> bool:
        return cache.rooms()[0][0].data_ptr() == self.rooms[0][0].data_ptr()


def with_rows(tensor: Tensor, rows: int) -> Tensor:
    """Zeros after the first axis's end. Always a new tensor, so that its strides never vary."""
    result = tensor.new_zeros(rows, *tensor.shape[1:])
    result[: len(tensor)] = tensor
    return result
