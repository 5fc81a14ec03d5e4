"""Multiplying in 8-bit integers on an x86 CPU. Both kernels round alike, so they differ only in speed."""

import warnings

import torch
from torch import Tensor

from agentmem_compilers.models.kernels.cpu import has_operators

INPUT_LEVELS = 63
"""The largest input. With eight bits, a sum of two products would overflow on a CPU without VNNI."""
_FBGEMM_PRODUCT = "linear_with_input_q_dq_qweight_dq_output_fp32"


class FbgemmKernel:
    """The product of rows [N, I], which it rounds, with int8 `values` [O, I] that have `scales` [O]."""

    def __init__(self, values: Tensor, scales: Tensor) -> None:
        zero_points = torch.zeros(len(scales), dtype=torch.long)
        quantized = torch._make_per_channel_quantized_tensor(values, scales.double(), zero_points, 0)
        self._packed = torch.ops.quantized.linear_prepack(quantized, None)

    def __call__(self, rows: Tensor) -> Tensor:
        product: Tensor = getattr(torch.ops.quantized, _FBGEMM_PRODUCT)(rows, 1.0, INPUT_LEVELS + 1, self._packed)
        return product

    def dequantized(self) -> Tensor:
        with no_warnings():
            weight: Tensor = torch.ops.quantized.linear_unpack(self._packed)[0].dequantize()
        return weight


class AmxKernel:
    """The same product through oneDNN, which uses the matrix units (AMX) of newer Xeons. FBGEMM does not."""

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


def integer_kernel(values: Tensor, scales: Tensor) -> FbgemmKernel | AmxKernel:
    return AmxKernel(values, scales) if has_amx() else FbgemmKernel(values, scales)


def multiplies_integers(device: torch.device) -> bool:
    has_kernel = has_operators("quantized", "linear_prepack", "linear_unpack", _FBGEMM_PRODUCT)
    return device.type == "cpu" and has_kernel and torch.backends.quantized.engine in ("x86", "fbgemm")


def has_amx() -> bool:
    """Whether the CPU has AMX, and the operating system lets this process use it."""
    is_granted = bool(getattr(torch.cpu, "_init_amx", bool)())
    return is_granted and has_operators("onednn", "qlinear_prepack", "qlinear_pointwise")


def no_warnings() -> warnings.catch_warnings:
    """torch is moving quantized tensors to another package, and warns of that whenever one is made."""
    return warnings.catch_warnings(action="ignore")
