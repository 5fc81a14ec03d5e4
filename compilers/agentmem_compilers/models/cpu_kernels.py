"""Running a frozen model's linear layers through oneDNN, as torch's own compiler does on a CPU.

Eager torch rearranges a weight for every product, and in fp32 uses MKL, which leaves half of an AMD core idle.
"""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

PACKED_BYTES = 2 * 2**30
"""The most memory that one model's rearranged copies of its weights may take."""

_WORTH_A_CALL = 2**16  # values in a weight


def use_onednn(model: nn.Module) -> None:
    """The model's own weights must not change or move afterwards. Gradients still reach inputs and adapters."""
    room = PACKED_BYTES
    for layer in model.modules():
        if type(layer) is nn.Linear and _is_supported(layer.weight):
            weight, bias = layer.weight.detach(), None if layer.bias is None else layer.bias.detach()
            room -= weight.nbytes
            packed = torch.ops.mkldnn._reorder_linear_weight(weight) if room >= 0 else weight
            layer.forward = partial(_forward, weight, packed, bias)  # type: ignore[method-assign]


def _is_supported(weight: Tensor) -> bool:
    if weight.device.type != "cpu" or weight.numel() < _WORTH_A_CALL or not torch.backends.mkldnn.is_available():
        return False
    if weight.dtype == torch.bfloat16:
        return bool(torch.cpu._is_avx512_bf16_supported())
    return weight.dtype == torch.float32 and torch.backends.cpu.get_cpu_capability() in ("AVX2", "AVX512")


def _forward(weight: Tensor, packed: Tensor, bias: Tensor | None, inputs: Tensor) -> Tensor:
    """Inputs [..., I] and a weight [O, I] to [..., O]."""
    if weight.dtype == torch.float32 and inputs.numel() == inputs.shape[-1]:
        return nn.functional.linear(inputs, weight, bias)  # one row only streams the weight, which MKL does quicker
    product: Tensor = _Product.apply(weight, packed, bias, inputs.reshape(-1, inputs.shape[-1]))  # type: ignore[no-untyped-call]
    return product.view(*inputs.shape[:-1], len(weight))


class _Product(torch.autograd.Function):
    """torch has no derivative for oneDNN's product."""

    @staticmethod
    def forward(context: Any, weight: Tensor, packed: Tensor, bias: Tensor | None, rows: Tensor) -> Tensor:
        context.weight = weight
        return _product(rows, packed, bias)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[None, None, None, Tensor]:
        return None, None, None, _product(gradient, context.weight.T, None)


def _product(rows: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    if not len(rows):
        return rows.new_empty(0, weight.shape[0])
    product: Tensor = torch.ops.mkldnn._linear_pointwise(rows.contiguous(), weight, bias, "none", [], "")
    return product
