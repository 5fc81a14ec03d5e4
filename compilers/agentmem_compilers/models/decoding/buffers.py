"""The fixed buffers that hold a batch's key-value cache while a graph decodes it.

A graph has fixed shapes and addresses. So a batch's keys and values move into buffers that outlive it, with rows and
columns rounded up to powers of two.
"""

import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from transformers.cache_utils import Cache, DynamicLayer

from agentmem_compilers.models.llm.kv import BatchCache

_FEWEST_COLUMNS = 512


def next_power_of_two(count: int) -> int:
    return 1 << (count - 1).bit_length()


def shape_for(cache: BatchCache) -> tuple[int, int]:
    """The rows and columns that hold a cache and one more token."""
    return next_power_of_two(cache.initial_rows), max(_FEWEST_COLUMNS, next_power_of_two(cache.mask.shape[1] + 1))


def bytes_for(cache: BatchCache) -> int:
    rows, columns = shape_for(cache)
    return rows * columns * sum(part[0, :, 0].nbytes for layer in cache.kv_buffers() for part in layer)


class _FixedLayer(DynamicLayer):
    def __init__(self, keys: Tensor, values: Tensor, column: Tensor) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.keys, self.values = self._buffers = keys, values
        self._column, self.is_initialized = column, True

    def update(self, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        keys, values = self._buffers
        return keys.index_copy_(2, self._column, key_states), values.index_copy_(2, self._column, value_states)


class StepBuffers:
    """Keys and values [rows, H, columns, E] for every layer. They hold one cache at a time."""

    def __init__(self, like: BatchCache) -> None:
        rows, columns = shape_for(like)
        self.size = bytes_for(like)
        self.kv_buffers = [
            [part.new_zeros(rows, part.shape[1], columns, part.shape[3]) for part in layer]
            for layer in like.kv_buffers()
        ]
        self.column = like.mask.new_zeros(1, dtype=torch.long)  # where the step's token goes
        self.positions = like.mask.new_zeros(rows, 1, dtype=torch.long)
        self.seen = like.mask.new_zeros(rows, 1, columns)
        self.ages = like.mask.new_zeros(rows, 1, columns, dtype=torch.long)
        self.layers = Cache(layers=[_FixedLayer(keys, values, self.column) for keys, values in self.kv_buffers])
        self._current_cache: Callable[[], BatchCache | None] = lambda: None

    def open_column(self, cache: BatchCache) -> None:
        """Move the cache into these buffers, and add the column that the next step will fill."""
        self._move_in(cache)
        count, column = cache.mask.shape
        self.column.fill_(column)
        self.positions[:count] = cache.extend(cache.mask.new_ones(count, 1))
        self.seen.zero_()[:count, :, : column + 1] = cache.seen(1)
        self.ages[:count, :, : column + 1] = cache.ages(1)
        cache.sync_length()

    def _move_in(self, cache: BatchCache) -> None:
        if self._holds(cache):
            return
        if (previous := self._current_cache()) and self._holds(previous):
            previous.move_to([[torch.empty_like(part) for part in layer] for layer in previous.kv_buffers()])
        # The buffers are zeroed, because a mask would not hide an earlier batch's values if they had overflowed.
        cache.move_to([[part.zero_() for part in layer] for layer in self.kv_buffers])
        self._current_cache = weakref.ref(cache)

    def _holds(self, cache: BatchCache) -> bool:
        return cache.kv_buffers()[0][0].data_ptr() == self.kv_buffers[0][0].data_ptr()


def padded_to_rows(tensor: Tensor, rows: int) -> Tensor:
    """Pad the first axis with zeros. The result is always a new tensor, so that its strides never vary."""
    result = tensor.new_zeros(rows, *tensor.shape[1:])
    result[: len(tensor)] = tensor
    return result
