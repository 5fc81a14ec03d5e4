"""One decoding step as a CUDA graph, captured from the model's ordinary code.

Python takes longer to launch a step's thousand kernels than a GPU takes to run them. A capture replays them with one
launch, and needs no compiler. It fixes every shape and address, so a step's inputs are copied to where the graph reads
them. A batch's keys and values move into buffers that outlive it, with rows and columns rounded up to powers of two.
"""

import gc
import threading
import weakref
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
from torch import Tensor
from transformers.cache_utils import Cache, DynamicLayer

from agentmem_compilers.models.device import available_bytes
from agentmem_compilers.models.kernels.cuda import attending_from_one_token
from agentmem_compilers.models.llm.decoder import Decoder
from agentmem_compilers.models.llm.kv import BatchCache
from agentmem_compilers.models.request import LayerEdits, RowEdit

_BUFFER_SHARE_OF_FREE = 0.25
_GRAPHS_KEPT = 32
_FEWEST_COLUMNS = 512  # so that short prompts all use one shape
_capturing = threading.Lock()  # a capture starts by waiting for the whole card, which would spoil another thread's

ForwardPass = Callable[[], Tensor]


def cuda_graph(run: ForwardPass, device: torch.device) -> ForwardPass:
    """Return a function that replays the kernels of `run`, and that returns the same tensor each time."""
    graph, stream = torch.cuda.CUDAGraph(), _capturing_stream(device)
    stream.wait_stream(torch.cuda.current_stream(device))
    with _capturing, torch.cuda.stream(stream):
        run()  # libraries set themselves up at first use, which a capture forbids
        with _gc_disabled(), torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local"):
            output = run()

    def replay() -> Tensor:
        graph.replay()
        return output

    return replay


@contextmanager
def _gc_disabled() -> Iterator[None]:
    """Destroying an old graph in the middle of a capture would spoil it."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


@cache  # cuBLAS keeps a workspace for every stream that it meets
def _capturing_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)


def _next_power_of_two(count: int) -> int:
    return 1 << (count - 1).bit_length()


def shape_for(cache: BatchCache) -> tuple[int, int]:
    """The rows and columns that hold a cache and one more token."""
    return _next_power_of_two(cache.initial_rows), max(_FEWEST_COLUMNS, _next_power_of_two(cache.mask.shape[1] + 1))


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


class _StepBuffers:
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
        self._last_cache: Callable[[], BatchCache | None] = lambda: None

    @property
    def holder(self) -> BatchCache | None:
        """The cache that lies in these buffers, unless its batch has ended or it has moved on."""
        cache = self._last_cache()
        return cache if cache and cache.kv_buffers()[0][0].data_ptr() == self.kv_buffers[0][0].data_ptr() else None

    def open_column(self, cache: BatchCache) -> None:
        """Move the cache into these buffers, and add the column that the next step will fill."""
        if self.holder is not cache:
            # The buffers are zeroed, because a mask would not hide an earlier batch's values if they had overflowed.
            cache.move_to([[part.zero_() for part in layer] for layer in self.kv_buffers])
            self._last_cache = weakref.ref(cache)
        count, column = cache.mask.shape
        self.column.fill_(column)
        self.positions[:count] = cache.extend(cache.mask.new_ones(count, 1))
        self.seen.zero_()[:count, :, : column + 1] = cache.seen(1)
        self.ages[:count, :, : column + 1] = cache.ages(1)
        cache.sync_length()


@dataclass
class _Graph:
    buffers: _StepBuffers
    replay: ForwardPass
    inputs: list[Tensor]  # the token's embeddings, then each edit's tensors


class CapturedStep:
    """Keeps a graph for each batch shape, set of weights and kind of edit. Another skill only changes the inputs."""

    def __init__(
        self, decoder: Decoder, capture: Callable[[ForwardPass, torch.device], ForwardPass] = cuda_graph
    ) -> None:
        self._decoder, self._capture = decoder, capture
        self._graphs: dict[Hashable, _Graph] = {}  # the least recently used come first

    @torch.no_grad()
    def __call__(self, embedded: Tensor, cache: BatchCache, edits: Sequence[LayerEdits]) -> Tensor | None:
        """Run one step, from embeddings [B, 1, D] to hidden states [B, 1, D].

        Returns None, and changes nothing, if an edit is not a `RowEdit`, if memory is short, or if another batch is
        using the graph.
        """
        listed = [(layer, edit) for by_layer in edits for layer, edit in by_layer.items()]
        row_edits = [(layer, edit) for layer, edit in listed if isinstance(edit, RowEdit)]
        if len(row_edits) < len(listed) or not (graph := self._opened_graph(embedded, cache, row_edits)):
            return None
        given = [embedded, *(tensor for _, edit in row_edits for tensor in edit.tensors)]
        for fixed, tensor in zip(graph.inputs, given, strict=True):
            fixed[: len(tensor)] = tensor
        return graph.replay()[: len(embedded)].clone()  # the next replay writes over the graph's output

    def forget(self, keep_bytes: float = 0) -> None:
        """Free graphs that no batch is using, until the buffers of all take at most `keep_bytes`."""
        for key in [key for key, graph in self._graphs.items() if not graph.buffers.holder]:
            if self._bytes() > keep_bytes or len(self._graphs) > _GRAPHS_KEPT:
                del self._graphs[key]

    def _bytes(self) -> int:
        return sum(graph.buffers.size for graph in self._graphs.values())

    def _opened_graph(self, embedded: Tensor, cache: BatchCache, edits: Sequence[tuple[int, RowEdit]]) -> _Graph | None:
        """Find or capture the step's graph, and move the cache into its buffers."""
        kinds = ((layer, edit.function, *(tensor.shape[1:] for tensor in edit.tensors)) for layer, edit in edits)
        key = (shape_for(cache), self._decoder.variant, self._decoder.adapters_loaded, *kinds)
        if graph := self._graphs.get(key):
            if graph.buffers.holder not in (None, cache):
                return None
            graph.buffers.open_column(cache)
            del self._graphs[key]
        elif self._make_room(bytes_for(cache)):
            buffers = _StepBuffers(cache)
            buffers.open_column(cache)
            graph = self._new_graph(buffers, embedded, edits)
        else:
            return None
        self._graphs[key] = graph
        return graph

    def _make_room(self, needed: int) -> bool:
        left_for_others = _BUFFER_SHARE_OF_FREE * (available_bytes(self._decoder.device) + self._bytes()) - needed
        self.forget(left_for_others)
        return self._bytes() <= left_for_others

    def _new_graph(self, buffers: _StepBuffers, embedded: Tensor, edits: Sequence[tuple[int, RowEdit]]) -> _Graph:
        decoder, rows = self._decoder, len(buffers.positions)
        token = _padded_to_rows(embedded, rows)
        fixed = [(layer, edit.with_tensors([_padded_to_rows(t, rows) for t in edit.tensors])) for layer, edit in edits]

        def run() -> Tensor:
            masks = decoder.window.masks(buffers.seen, buffers.ages)
            with attending_from_one_token(decoder.config), decoder.editing(*({layer: edit} for layer, edit in fixed)):
                return decoder.forward(token, masks, buffers.positions, buffers.layers)

        inputs = [token, *(tensor for _, edit in fixed for tensor in edit.tensors)]
        return _Graph(buffers, self._capture(run, decoder.device), inputs)


def _padded_to_rows(tensor: Tensor, rows: int) -> Tensor:
    """A new tensor, whose first axis is padded with zeros."""
    result = tensor.new_zeros(rows, *tensor.shape[1:])
    result[: len(tensor)] = tensor
    return result
