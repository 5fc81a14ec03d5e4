"""One decoding step as a CUDA graph, captured from the model's ordinary code.

Python takes longer to launch a step's thousand kernels than a GPU takes to run them. A capture replays them with one
launch, and needs no compiler. It fixes every address, so a step's inputs are copied to where the graph reads them.
"""

import gc
import weakref
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cache
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from agentmem_compilers.models.decoding.buffers import StepBuffers, bytes_for, padded_to_rows, shape_for
from agentmem_compilers.models.device import available_bytes
from agentmem_compilers.models.llm.kv import BatchCache
from agentmem_compilers.models.request import LayerEdits, RowEdit

if TYPE_CHECKING:
    from agentmem_compilers.models.llm.decoder import Decoder

_BUFFER_SHARE_OF_FREE, _GRAPHS_KEPT = 0.25, 8

ForwardPass = Callable[[], Tensor]


def cuda_graph(run: ForwardPass, device: torch.device) -> ForwardPass:
    """Return a function that replays the kernels of `run`, and that returns the same tensor each time."""
    graph, stream = torch.cuda.CUDAGraph(), _capturing_stream(device)
    stream.wait_stream(torch.cuda.current_stream(device))
    with torch.cuda.stream(stream):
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


@dataclass
class _Graph:
    replay: ForwardPass
    inputs: list[Tensor]  # the token's embeddings, then each edit's tensors
    batch: Callable[[], BatchCache | None]  # a weak reference to the cache that the graph was captured for


@dataclass
class _BuffersAndGraphs:
    buffers: StepBuffers
    graphs: OrderedDict[Hashable, _Graph] = field(default_factory=OrderedDict)


class CapturedStep:
    """Keeps a graph for each batch shape, set of weights and kind of edit. Another skill only changes the inputs."""

    def __init__(
        self, decoder: "Decoder", capture: Callable[[ForwardPass, torch.device], ForwardPass] = cuda_graph
    ) -> None:
        self._decoder, self._capture = decoder, capture
        self._shapes = OrderedDict[tuple[int, int], _BuffersAndGraphs]()

    @torch.no_grad()
    def __call__(self, embedded: Tensor, cache: BatchCache, edits: Sequence[LayerEdits]) -> Tensor | None:
        """Run one step, from embeddings [B, 1, D] to hidden states [B, 1, D].

        Returns None, and changes nothing, if an edit is not a `RowEdit` or if memory is short.
        """
        listed = [(layer, edit) for by_layer in edits for layer, edit in by_layer.items()]
        row_edits = [(layer, edit) for layer, edit in listed if isinstance(edit, RowEdit)]
        if len(row_edits) < len(listed) or not (shape := self._shape_for(cache)):
            return None
        shape.buffers.open_column(cache)
        graph = self._graph_for(shape, cache, embedded, row_edits)
        given = [embedded, *(tensor for _, edit in row_edits for tensor in edit.tensors)]
        for fixed, tensor in zip(graph.inputs, given, strict=True):
            fixed[: len(tensor)] = tensor
        return graph.replay()[: len(embedded)].clone()  # the next replay writes over the graph's output

    def _shape_for(self, cache: BatchCache) -> _BuffersAndGraphs | None:
        if (key := shape_for(cache)) not in self._shapes:
            held = sum(shape.buffers.size for shape in self._shapes.values())
            if (free := _BUFFER_SHARE_OF_FREE * (available_bytes(self._decoder.device) + held) - bytes_for(cache)) < 0:
                return None
            while held > free:
                held -= self._shapes.popitem(last=False)[1].buffers.size
            self._shapes[key] = _BuffersAndGraphs(StepBuffers(cache))
        self._shapes.move_to_end(key)
        return self._shapes[key]

    def _graph_for(
        self, shape: _BuffersAndGraphs, cache: BatchCache, embedded: Tensor, edits: Sequence[tuple[int, RowEdit]]
    ) -> _Graph:
        variant, graphs = self._decoder.variant, shape.graphs
        key = (variant, *((layer, edit.function, *(t.shape[1:] for t in edit.tensors)) for layer, edit in edits))
        # An adapter of the same name may be loaded again at other addresses, so its graph serves one batch only.
        if key not in graphs or (variant and graphs[key].batch() is not cache):
            graphs[key] = self._new_graph(shape.buffers, cache, embedded, edits)
        graphs.move_to_end(key)
        if len(graphs) > _GRAPHS_KEPT:
            graphs.popitem(last=False)
        return graphs[key]

    def _new_graph(
        self, buffers: StepBuffers, cache: BatchCache, embedded: Tensor, edits: Sequence[tuple[int, RowEdit]]
    ) -> _Graph:
        decoder, rows = self._decoder, len(buffers.positions)
        token = padded_to_rows(embedded, rows)
        fixed = [(layer, edit.with_tensors([padded_to_rows(t, rows) for t in edit.tensors])) for layer, edit in edits]

        def run() -> Tensor:
            masks = decoder.window.masks(buffers.seen, buffers.ages)
            with decoder.editing(*({layer: edit} for layer, edit in fixed)):
                return decoder.forward(token, masks, buffers.positions, buffers.layers)

        inputs = [token, *(tensor for _, edit in fixed for tensor in edit.tensors)]
        return _Graph(self._capture(run, decoder.device), inputs, weakref.ref(cache))
