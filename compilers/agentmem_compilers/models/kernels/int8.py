"""A language model's linear layers in 8 bits, for `--dtype int8`.

Each output has its own scale. On a GPU only the weights are rounded, which halves their memory. An x86 CPU rounds
the inputs too, and multiplies in integers, which is quicker than fp32. A few of a hidden state's values are
huge, and a scale that fits them would round the rest to zero. So inputs and weights are first given the same
rotation R, which spreads those values out and changes no product (as in QuaRot, arXiv 2404.00456):

    x Wᵀ = (x R)(W R)ᵀ        R: Hadamard blocks on the diagonal
"""

import math
import warnings
from concurrent.futures import ThreadPoolExecutor
from functools import cache, cached_property, partial
from typing import Any

import torch
from torch import Tensor, nn

from agentmem_compilers.models.kernels.cpu import Kernel, has_operators, linear_through

_BLOCK = 128  # the largest side of a Hadamard block
_ROWS_AT_ONCE = 512
_WEIGHT_LEVELS = 127
_INPUT_LEVELS = 63  # with eight bits, a sum of two products would overflow on a CPU without VNNI
_FBGEMM_PRODUCT = "linear_with_input_q_dq_qweight_dq_output_fp32"


class RoundedMatrix:
    """An int8 weight [O, I] that is dequantized for each product. It runs on any device."""

    def __init__(self, weight: Tensor, device: torch.device) -> None:
        self._values, self._scales = _rounded(weight.to(device))

    def __call__(self, rows: Tensor) -> Tensor:
        return nn.functional.linear(rows, self.dequantized(rows.dtype))

    def dequantized(self, dtype: torch.dtype) -> Tensor:
        return self._values * self._scales.to(dtype)[:, None]

    def transposed(self) -> Kernel:
        return lambda rows: rows @ self.dequantized(rows.dtype)


class FbgemmKernel:
    """The product of rows [N, I], which it rounds, with int8 `values` [O, I] that have `scales` [O]."""

    def __init__(self, values: Tensor, scales: Tensor) -> None:
        zero_points = torch.zeros(len(scales), dtype=torch.long)
        quantized = torch._make_per_channel_quantized_tensor(values, scales.double(), zero_points, 0)
        self._packed = torch.ops.quantized.linear_prepack(quantized, None)

    def __call__(self, rows: Tensor) -> Tensor:
        product: Tensor = getattr(torch.ops.quantized, _FBGEMM_PRODUCT)(rows, 1.0, _INPUT_LEVELS + 1, self._packed)
        return product

    def dequantized(self) -> Tensor:
        with _no_warnings():
            weight: Tensor = torch.ops.quantized.linear_unpack(self._packed)[0].dequantize()
        return weight


class AmxKernel:
    """The same product through oneDNN, which unlike FBGEMM uses the matrix units (AMX) of newer Xeons."""

    def __init__(self, values: Tensor, scales: Tensor) -> None:
        self._packed, self._scales = torch.ops.onednn.qlinear_prepack(values, None), scales
        self._zero_points = torch.zeros(len(scales), dtype=torch.long)

    def __call__(self, rows: Tensor) -> Tensor:
        inputs, weight = (rows.round_().to(torch.int8), 1.0, 0), (self._packed, self._scales, self._zero_points)
        product: Tensor = torch.ops.onednn.qlinear_pointwise(
            *inputs, *weight, None, 1.0, 0, torch.float32, "none", [], ""
        )
        return product

    def dequantized(self) -> Tensor:
        weight: Tensor = self._packed.to_dense().T * self._scales[:, None]
        return weight


class IntegerMatrix:
    """A rotated weight [O, I], packed for the CPU. Each input row has its own scale, so rows are independent."""

    def __init__(self, weight: Tensor) -> None:
        parts = [_rounded(_rotated(rows.float())) for rows in weight.split(_ROWS_AT_ONCE)]
        values, scales = (torch.cat(part) for part in zip(*parts, strict=True))
        self._kernel = (AmxKernel if has_amx() else FbgemmKernel)(values, scales)  # both round alike

    def __call__(self, rows: Tensor) -> Tensor:
        rotated = _rotated(rows)
        scales = _scales(rotated, _INPUT_LEVELS)  # [N, 1]
        return self._kernel(rotated.div_(scales)).mul_(scales)

    def dequantized(self, dtype: torch.dtype) -> Tensor:
        return _rotated(self._kernel.dequantized(), back=True).to(dtype)

    def transposed(self) -> Kernel:
        with _no_warnings():
            return IntegerMatrix(self.dequantized(torch.float32).T)


class Int8Linear(nn.Linear):
    """Subclasses `Linear`, so that adapters attach to it. Its `weight` is dequantized each time that it is read."""

    def __init__(self, layer: nn.Linear, device: torch.device, dtype: torch.dtype) -> None:
        nn.Module.__init__(self)
        self.out_features, self.in_features = layer.weight.shape
        self.register_parameter("bias", layer.bias)
        weight, self._dtype = layer.weight.detach(), dtype
        self._matrix = IntegerMatrix(weight) if multiplies_integers(device) else RoundedMatrix(weight, device)

    @property
    def weight(self) -> Tensor:  # type: ignore[override]
        return self._matrix.dequantized(self._dtype)

    def forward(self, inputs: Tensor) -> Tensor:
        product = linear_through(self.out_features, self._matrix, lambda: self._backward, inputs)
        return product if self.bias is None else product + self.bias

    @cached_property
    def _backward(self) -> Kernel:
        """This kernel is made when the first gradient arrives, so a layer that gets none never pays for it."""
        return self._matrix.transposed()


def round_to_int8(model: Any, device: torch.device, dtype: torch.dtype) -> None:
    """Round a model that lies on the CPU, and move it to `device`. Its other weights get `dtype`."""
    head = model.get_output_embeddings()
    layers = {name: layer for name, layer in model.named_modules() if type(layer) is nn.Linear and layer is not head}
    with _no_warnings(), ThreadPoolExecutor(torch.get_num_threads()) as pool:  # a weight is packed on one thread
        rounded = pool.map(partial(Int8Linear, device=device, dtype=dtype), layers.values())
        for name, layer in zip(layers, rounded, strict=True):
            model.set_submodule(name, layer)
        for parameter in model.parameters():  # buffers, such as rotary frequencies, keep their precision
            parameter.data = parameter.data.to(device, dtype if parameter.is_floating_point() else None)
        model.to(device)
        if type(head) is nn.Linear and multiplies_integers(device):
            # The head keeps its weight, which is often the embedding table too.
            head.forward = Int8Linear(head, device, dtype).forward  # type: ignore[method-assign, assignment]


def free_int8(model: nn.Module) -> None:
    """Delete the rounded weights. They are not parameters, so moving the model off a GPU leaves them there."""
    for layer in model.modules():
        if isinstance(layer, Int8Linear):
            vars(layer).pop("_backward", None)
            del layer._matrix


def is_int8(model: nn.Module) -> bool:
    return any(isinstance(layer, Int8Linear) for layer in model.modules())


def precision_of(model: Any) -> str:
    """The model's precision as text. It goes into cache keys, because results differ with it."""
    return f"{model.dtype} int8" if is_int8(model) else str(model.dtype)


def _rounded(weight: Tensor) -> tuple[Tensor, Tensor]:
    """A weight [O, I] as int8 values [O, I] and scales [O]."""
    scales = _scales(weight, _WEIGHT_LEVELS).float()
    return (weight / scales).round_().to(torch.int8), scales[:, 0]


def _scales(rows: Tensor, levels: int) -> Tensor:
    largest = torch.maximum(rows.amax(dim=1, keepdim=True), -rows.amin(dim=1, keepdim=True))
    return largest.float().clamp_(min=1e-30) / levels


def _rotated(rows: Tensor, *, back: bool = False) -> Tensor:
    block = _hadamard(math.gcd(rows.shape[1], _BLOCK))
    return (rows.reshape(-1, len(block)) @ (block.T if back else block)).view(rows.shape)


@cache
def _hadamard(size: int) -> Tensor:
    """An orthogonal matrix [size, size]. Without its rows' random signs, an input's mean would pile up in one value."""
    matrix = torch.ones(1, 1)
    while len(matrix) < size:
        matrix = torch.kron(matrix, torch.tensor([[1.0, 1.0], [1.0, -1.0]]))
    signs = torch.randint(2, (size, 1), generator=torch.Generator().manual_seed(0)) * 2 - 1
    return signs * matrix / math.sqrt(size)


def multiplies_integers(device: torch.device) -> bool:
    has_kernel = has_operators("quantized", "linear_prepack", "linear_unpack", _FBGEMM_PRODUCT)
    return device.type == "cpu" and has_kernel and torch.backends.quantized.engine in ("x86", "fbgemm")


def has_amx() -> bool:
    """Whether the CPU has AMX, and the operating system lets this process use it."""
    is_granted = bool(getattr(torch.cpu, "_init_amx", bool)())
    return is_granted and has_operators("onednn", "qlinear_prepack", "qlinear_pointwise")


def _no_warnings() -> warnings.catch_warnings:
    """torch is moving quantized tensors to another package, and warns of that whenever one is made."""
    return warnings.catch_warnings(action="ignore")
