"""One decoding step as one compiled graph, which on a GPU is replayed as a CUDA graph.

Edits are inputs of the graph, so another skill changes only their values and needs no new graph.
"""

from collections import OrderedDict
from collections.abc import Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from agentmem_compilers.models.decoding.buffers import StepBuffers, padded_to_rows, shape_for
from agentmem_compilers.models.llm.kv import BatchCache
from agentmem_compilers.models.request import LayerEdits

if TYPE_CHECKING:
    from agentmem_compilers.models.llm.decoder import Decoder

_SHAPES_KEPT, _MOST_GRAPHS = 4, 256


class CompiledStep:
    """`backend` names a backend of torch.compile. Each new batch shape is compiled on first use."""

    def __init__(self, decoder: "Decoder", backend: Any = "inductor") -> None:
        self._decoder, self._buffers = decoder, OrderedDict[tuple[int, int], StepBuffers]()
        self._edits: Sequence[LayerEdits] = ()
        # The hooks are permanent, because adding or removing one would make the graph compile again.
        for number, layer in enumerate(decoder.layers):
            layer.register_forward_pre_hook(partial(self._edit, number))
        mode = "reduce-overhead" if decoder.device.type == "cuda" and backend == "inductor" else None
        self._graph = torch.compile(decoder.forward, fullgraph=True, dynamic=False, backend=backend, mode=mode)

    @torch.no_grad()
    def __call__(self, embedded: Tensor, cache: BatchCache, edits: Sequence[LayerEdits]) -> Tensor:
        """Run one step, from [B, 1, D] to [B, 1, D]. `edits` must be made for `Decoder.step_rows` rows."""
        buffers = self._buffers_for(cache)
        buffers.open_column(cache)
        masks, positions = self._decoder.window.masks(buffers.seen, buffers.ages), buffers.positions
        self._edits = edits
        try:
            with torch._dynamo.config.patch(recompile_limit=_MOST_GRAPHS):
                torch.compiler.cudagraph_mark_step_begin()
                hidden = self._graph(padded_to_rows(embedded, len(positions)), masks, positions, buffers.layers)
        finally:
            self._edits = ()
        return hidden[: len(embedded)].clone()  # the next replay writes over the graph's output

    def _buffers_for(self, cache: BatchCache) -> StepBuffers:
        if (key := shape_for(cache)) not in self._buffers:
            while len(self._buffers) >= _SHAPES_KEPT:
                self._buffers.popitem(last=False)
            buffers = self._buffers[key] = StepBuffers(cache)
            for tensor in (buffers.column, *(part for layer in buffers.kv_buffers for part in layer)):
                torch._dynamo.mark_static_address(tensor)  # or a CUDA graph would copy it at every step
        self._buffers.move_to_end(key)
        return self._buffers[key]

    def _edit(self, number: int, _: nn.Module, args: tuple[Any, ...]) -> tuple[Any, ...]:
        for by_layer in self._edits:
            if number in by_layer:
                args = (by_layer[number](args[0]), *args[1:])
        return args
