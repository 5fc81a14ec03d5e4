"""A skill as a LoRA: every linear layer's output gains `up @ down @ input`, with no further scale."""

import math
import uuid
from collections.abc import Collection, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from agentmem_compilers.models.llm.decoder import Decoder
from agentmem_compilers.models.request import Updates
from agentmem_stores.artifact import Array
from agentmem_stores.errors import ArtifactError
from agentmem_stores.hashing import content_hash

_RATE = 1.5e-3
_NARROW_RATE = 0.05
_NARROW_TENSORS = 8  # two on each of four layers


class Lora(nn.Module):
    """A LoRA whose tensors are named LAYER.MODULE.down [R, I] and LAYER.MODULE.up [O, R].

    It acts through hooks and leaves the model's modules alone, so any number of LoRAs can share one decoder.
    """

    def __init__(self, decoder: Decoder, tensors: Mapping[str, Array]) -> None:
        super().__init__()
        self._decoder, self._names = decoder, sorted(tensors)
        shapes = linear_shapes(decoder)
        for name, tensor in tensors.items():
            module, _, part = name.rpartition(".")
            inputs, outputs = shapes.get(module, (None, None))
            fits = len(tensor) == outputs if part == "up" else tensor.shape[1] == inputs
            if not fits:
                raise ArtifactError(f"a skill's LoRA does not fit the layers of {decoder.identity.name}")
        self.matrices = nn.ParameterList(
            torch.tensor(tensors[name], dtype=torch.float32, device=decoder.layer_device(int(name.partition(".")[0])))
            for name in self._names
        )
        self._variant = content_hash(*(tensors[name].tobytes() for name in self._names))
        self.requires_grad_(False)

    def export(self) -> dict[str, Array]:
        return {name: m.detach().cpu().half().numpy() for name, m in zip(self._names, self.matrices, strict=True)}

    def updates(self) -> list[Updates]:
        decoder, matrices = self._decoder, [matrix.detach() for matrix in self.matrices]
        layers = next(name for name, module in decoder.model.named_modules() if module is decoder.layers)
        modules = [f"{layers}.{name.removesuffix('.down')}" for name in self._names[::2]]
        return [dict(zip(modules, zip(matrices[::2], matrices[1::2], strict=True), strict=True))]

    @contextmanager
    def applied(self) -> Iterator[None]:
        decoder, matrices = self._decoder, list(self.matrices)
        variant = decoder.variant
        with ExitStack() as hooks:
            for name, down, up in zip(self._names[::2], matrices[::2], matrices[1::2], strict=True):
                module = decoder.layers.get_submodule(name.removesuffix(".down"))
                hooks.enter_context(module.register_forward_hook(partial(_add_update, down, up)))
            # Cached prefixes must not outlive a training step.
            decoder.variant += uuid.uuid4().hex if matrices[0].requires_grad else self._variant
            try:
                yield
            finally:
                decoder.variant = variant


def new_lora(decoder: Decoder, rank: int, seed: int, modules: Collection[str] = ()) -> dict[str, Array]:
    """Initialise a LoRA that changes nothing yet, on these modules or else on every linear layer."""
    random, tensors = np.random.RandomState(seed), dict[str, Array]()
    for name, (inputs, outputs) in linear_shapes(decoder).items():
        if name in modules or not modules:
            tensors[f"{name}.down"] = random.standard_normal((rank, inputs)) / math.sqrt(inputs)
            tensors[f"{name}.up"] = np.zeros((outputs, rank))
    return tensors


def lora_rate(tensors: Mapping[str, Array]) -> float:
    """Return the learning rate. Adam moves every weight about as far, so a LoRA with few weights needs a higher one."""
    return _NARROW_RATE if len(tensors) <= _NARROW_TENSORS else _RATE


def linear_shapes(decoder: Decoder) -> dict[str, tuple[int, int]]:
    """Return the input and output widths of each linear layer, by its name under the model's list of layers."""
    shapes = {}
    for name, module in decoder.layers.named_modules():
        if isinstance(module, nn.Linear | Conv1D) and ".lora_" not in name:  # a fact store's adapter wraps layers
            shape = (module.nx, module.nf) if isinstance(module, Conv1D) else (module.in_features, module.out_features)
            shapes[name.removesuffix(".base_layer")] = shape
    return shapes


def _add_update(down: Tensor, up: Tensor, module: nn.Module, args: tuple[Any, ...], output: Tensor) -> Tensor:
    inputs: Tensor = args[0]  # [..., I]
    return output + (inputs.to(down) @ down.T @ up.T).to(output)
