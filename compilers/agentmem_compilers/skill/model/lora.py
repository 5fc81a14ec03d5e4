"""A skill as a LoRA: every linear layer's output gains `up @ down @ input`, with no further scale.

A tied LoRA draws all those matrices from one short vector, as Uni-LoRA does. Each entry of `up`, and of what is added
to a fixed `down`, is one value of the vector times a sign. The shuffle, the signs and the fixed part come from a seed.
"""

import math
import uuid
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from statistics import median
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
from agentmem_stores.skill_file import CompiledSkill, TiedWeights, from_levels, to_levels

Shapes = Mapping[str, tuple[int, int]]
"""The input and output widths of each linear layer, by its name under the model's list of layers."""

_RATE = 0.02
_VALUES_AT_RATE = 14_000
_RATE_EXPONENT = 0.4
# The rate was tuned on layers of about this width, and with weights of about this root mean square.
_USUAL_WIDTH = 1024
_USUAL_WEIGHT = 0.175
_PROBES = 16


class Lora:
    """A LoRA whose tensors are named LAYER.MODULE.down [R, I] and LAYER.MODULE.up [O, R].

    It acts through hooks and leaves the model's modules alone, so any number of LoRAs can share one decoder. Its
    matrices act in the model's precision, or each input would be copied to theirs, and kept for a backward pass.
    """

    def __init__(self, decoder: Decoder, tensors: Mapping[str, Array | Tensor]) -> None:
        self._decoder, self._variant = decoder, uuid.uuid4().hex
        self._factors: dict[str, tuple[Tensor, Tensor]] = {}
        self._hooks: dict[str, Callable[..., Tensor]] = {}
        shapes = linear_shapes(decoder)
        for module in sorted({name.rpartition(".")[0] for name in tensors}):
            down, up = (torch.as_tensor(tensors[f"{module}.{part}"]) for part in ("down", "up"))
            if (down.shape[1], len(up)) != shapes.get(module):
                raise _misfit(decoder)
            device = decoder.layer_device(int(module.partition(".")[0]))
            self._factors[module] = down, up
            self._hooks[module] = partial(_add_update, down.to(device, decoder.dtype), up.to(device, decoder.dtype))

    def updates(self) -> list[Updates]:
        layers = next(name for name, module in self._decoder.model.named_modules() if module is self._decoder.layers)
        return [{f"{layers}.{module}": (down.float(), up.float()) for module, (down, up) in self._factors.items()}]

    @contextmanager
    def applied(self) -> Iterator[None]:
        decoder, variant = self._decoder, self._decoder.variant
        with ExitStack() as hooks:
            for name, hook in self._hooks.items():
                hooks.enter_context(decoder.layers.get_submodule(name).register_forward_hook(hook))
            decoder.variant += self._variant
            try:
                yield
            finally:
                decoder.variant = variant


class TiedLora(nn.Module):
    """The `vector` [N] is all that is trained. E counts the entries of all matrices."""

    def __init__(self, decoder: Decoder, weights: TiedWeights) -> None:
        super().__init__()
        self._shapes, self._start = dict(sorted(linear_shapes(decoder).items())), weights
        if weights.layout != layout_of(self._shapes):
            raise _misfit(decoder)
        on_device = partial(torch.tensor, device=decoder.device)
        self.vector = nn.Parameter(on_device(weights.vector), requires_grad=False)
        random = np.random.RandomState(weights.seed)  # the one NumPy generator whose stream is frozen across versions
        entries = entries_of(self._shapes, weights.rank)
        self._order = on_device(random.permutation(entries))  # [E]
        self._signs = on_device(np.where(random.random_sample(entries) < 0.5, -1, 1).astype(np.float32))  # [E]
        self._fixed = [
            on_device((random.standard_normal((weights.rank, inputs)) / math.sqrt(inputs)).astype(np.float32))
            for inputs, _ in self._shapes.values()
        ]

    def weights(self) -> TiedWeights:
        return self._start.with_vector(self.vector.detach().cpu().numpy())

    def rounded(self) -> Tensor:
        """The vector as a file would hold it. Gradients pass through the rounding, so training allows for it."""
        exact = self.vector.detach()
        stored: Tensor = from_levels(*to_levels(exact))
        return self.vector + (stored - exact)

    def matrices(self, vector: Tensor) -> dict[str, Tensor]:
        rank, repeats = self._start.rank, math.ceil(len(self._order) / len(vector))
        entries = vector.repeat(repeats)[self._order] * self._signs  # [E]
        parts = iter(entries.split([rank * width for shape in self._shapes.values() for width in shape]))
        matrices = {}
        for (name, (inputs, outputs)), fixed in zip(self._shapes.items(), self._fixed, strict=True):
            # A wider layer sums more entries, so each must move less.
            damping = min(1.0, math.sqrt(_USUAL_WIDTH / inputs))
            matrices[f"{name}.down"] = fixed + damping * next(parts).view(rank, inputs)
            matrices[f"{name}.up"] = self._start.gain * next(parts).view(outputs, rank)
        return matrices


def new_tied(decoder: Decoder, values: int, rank: int, seed: int) -> TiedWeights:
    """Make weights that change nothing yet. Their `gain` follows the model's own, which vary ninefold by family."""
    shapes = linear_shapes(decoder)
    middle = len(decoder.layers) // 2
    sizes = [
        _weight_size(decoder, name, inputs) for name, (inputs, _) in shapes.items() if name.startswith(f"{middle}.")
    ]
    gain = float(f"{median(sizes or [_USUAL_WEIGHT]) / _USUAL_WEIGHT:.2g}")
    return TiedWeights(np.zeros(values, np.uint8), 0.0, gain, rank, seed, layout_of(shapes))


@torch.no_grad()
def _weight_size(decoder: Decoder, name: str, inputs: int) -> float:
    """Measure the root mean square of a layer's weights through its output, since they may be stored in 8 bits."""
    signs = torch.randn(_PROBES, inputs, generator=torch.Generator().manual_seed(0)).sign()
    probes = signs.to(decoder.layer_device(int(name.partition(".")[0])), decoder.dtype)
    layer = decoder.layers.get_submodule(name)
    products = (layer(probes) - layer(-probes)).float() / 2  # any bias cancels out
    return float(products.square().mean().sqrt()) / math.sqrt(inputs)


def expanded(decoder: Decoder, weights: TiedWeights) -> dict[str, Array]:
    """Return the matrices of the plain LoRA that these weights stand for."""
    tied = TiedLora(decoder, weights)
    return {name: matrix.half().cpu().numpy() for name, matrix in tied.matrices(tied.vector).items()}


def matrices_of(skill: CompiledSkill, decoder: Decoder) -> dict[str, Array]:
    """Return the matrices of a skill's LoRA. They are empty if the skill is a memory."""
    return expanded(decoder, skill.tied) if skill.tied else skill.matrices


def tied_rate(values: int) -> float:
    """Return the learning rate. Adam moves every value about as far, so fewer values need a higher one."""
    return float(_RATE * min(1.0, _VALUES_AT_RATE / values) ** _RATE_EXPONENT)


def entries_of(shapes: Shapes, rank: int) -> int:
    return rank * sum(map(sum, shapes.values()))


def layout_of(shapes: Shapes) -> str:
    """A hash of the layers that a vector is spread over. On any others, it would be noise."""
    return content_hash(sorted(shapes.items()))[:8]


def linear_shapes(decoder: Decoder) -> Shapes:
    shapes = {}
    for name, module in decoder.layers.named_modules():
        if isinstance(module, nn.Linear | Conv1D) and ".lora_" not in name:  # a fact store's adapter wraps layers
            shape = (module.nx, module.nf) if isinstance(module, Conv1D) else (module.in_features, module.out_features)
            shapes[name.removesuffix(".base_layer")] = shape
    return shapes


def _misfit(decoder: Decoder) -> ArtifactError:
    return ArtifactError(f"a skill's LoRA does not fit the layers of {decoder.identity.name}")


def _add_update(down: Tensor, up: Tensor, module: nn.Module, args: tuple[Any, ...], output: Tensor) -> Tensor:
    inputs, outputs = args[0].flatten(end_dim=-2).to(down), output.flatten(end_dim=-2)  # [N, I], [N, O]
    return torch.addmm(outputs, inputs @ down.T, up.T).view_as(output)
