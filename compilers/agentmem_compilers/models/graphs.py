"""One decoding step as one compiled graph, which on a GPU is replayed as a CUDA graph.

A graph has fixed shapes and addresses. So a batch's keys and values move into buffers that outlive it, with rows and
columns rounded up to powers of two. Edits are inputs of the graph: another skill is other values, not another graph.
"""

import weakref
from collections import OrderedDict
from collections.abc import Callable, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn
from transformers.cache_utils import Cache, DynamicLayer

from agentmem_compilers.models.kv import BatchCache
from agentmem_compilers.models.memory import LayerEdits

if TYPE_CHECKING:
    from agentmem_compilers.models.decoder import Decoder

_FEWEST_COLUMNS, _SHAPES_KEPT, _MOST_GRAPHS = 512, 4, 256


def rounded(count: int) -> int:
    return 1 << (count - 1).bit_length()


class _FixedLayer(DynamicLayer):
    def __init__(self, keys: Tensor, values: Tensor, column: Tensor) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.keys, self.values, self._room, self._column, self.is_initialized = (
            keys,
            values,
            (keys, values),
            column,
            True,
        )

    def update(self, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        keys, values = self._room
        return keys.index_copy_(2, self._column, key_states), values.index_copy_(2, self._column, value_states)


class _Buffers:
    """Keys and values [rows, H, columns, E] of every layer, which one cache at a time lives in."""

    def __init__(self, like: BatchCache, rows: int, columns: int) -> None:
        self.rooms = [
            [own.new_zeros(rows, own.shape[1], columns, own.shape[3]) for own in room] for room in like.rooms()
        ]
        self.column = like.mask.new_zeros(1, dtype=torch.long)
        for tensor in (self.column, *(own for room in self.rooms for own in room)):
            torch._dynamo.mark_static_address(tensor)  # or a CUDA graph would copy it at every step
        self.layers = Cache(layers=[_FixedLayer(keys, values, self.column) for keys, values in self.rooms])
        self._tenant: Callable[[], BatchCache | None] = lambda: None

    def take_in(self, cache: BatchCache) -> None:
        if self._holds(cache):
            return
        if (other := self._tenant()) and self._holds(other):
            other.move_to([[torch.empty_like(own) for own in room] for room in other.rooms()])
        # A mask hides what an earlier batch left, unless that overflowed.
        cache.move_to([[own.zero_() for own in room] for room in self.rooms])
        self._tenant = weakref.ref(cache)

    def _holds(self, cache: BatchCache) -> bool:
        return cache.rooms()[0][0].data_ptr() == self.rooms[0][0].data_ptr()


class CompiledStep:
    """`backend` is one of torch.compile's. Each new shape is compiled on first use."""

    def __init__(self, decoder: "Decoder", backend: Any = "inductor") -> None:
        self._decoder, self._buffers = decoder, OrderedDict[tuple[int, int], _Buffers]()
        self._edits: Sequence[LayerEdits] = ()
        for number, layer in enumerate(decoder.layers):  # hooks that came and went would be compiled anew each time
            layer.register_forward_pre_hook(partial(self._edit, number))
        mode = "reduce-overhead" if decoder.device.type == "cuda" and backend == "inductor" else None
        self._graph = torch.compile(decoder.forward, fullgraph=True, dynamic=False, backend=backend, mode=mode)

    @torch.no_grad()
    def __call__(self, embedded: Tensor, cache: BatchCache, edits: Sequence[LayerEdits]) -> Tensor:
        """[B, 1, D] to [B, 1, D]. `edits` are for `rounded(cache.first_rows)` rows."""
        count, column = cache.mask.shape
        rows, columns = rounded(cache.first_rows), max(_FEWEST_COLUMNS, rounded(column + 1))
        buffers = self._buffers_for(cache, rows, columns)
        buffers.take_in(cache)
        buffers.column.fill_(column)
        positions = _padded(cache.extend(cache.mask.new_ones(count, 1)), rows)
        masks = self._decoder.window.masks(_padded(cache.seen(1), rows, columns), _padded(cache.ages(1), rows, columns))
        self._edits = edits
        try:
            with torch._dynamo.config.patch(recompile_limit=_MOST_GRAPHS):
                torch.compiler.cudagraph_mark_step_begin()
                hidden = self._graph(_padded(embedded, rows), masks, positions, buffers.layers)
        finally:
            self._edits = ()
        cache.expose_all()
        return hidden[:count].clone()  # the next replay writes over the graph's output

    def _buffers_for(self, cache: BatchCache, rows: int, columns: int) -> _Buffers:
        if (key := (rows, columns)) not in self._buffers:
            while len(self._buffers) >= _SHAPES_KEPT:
                self._buffers.popitem(last=False)
            self._buffers[key] = _Buffers(cache, *key)
        self._buffers.move_to_end(key)
        return self._buffers[key]

    def _edit(self, number: int, _: nn.Module, args: tuple[Any, ...]) -> tuple[Any, ...]:
        for by_layer in self._edits:
            if number in by_layer:
                args = (by_layer[number](args[0]), *args[1:])
        return args


def _padded(tensor: Tensor, rows: int, columns: int = 0) -> Tensor:
    """Zeros after the first axis's end, and the last's. Always a new tensor, so that its strides never vary."""
    result = tensor.new_zeros(rows, *tensor.shape[1:-1], columns or tensor.shape[-1])
    result[: len(tensor), ..., : tensor.shape[-1]] = tensor
    return result
