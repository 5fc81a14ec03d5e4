"""Running a frozen model's RMS norms as one kernel each. The model's own code launches seven or more for a norm."""

from functools import partial

import torch
from torch import Tensor, nn


@torch.no_grad()
def use_fused_norms(model: nn.Module) -> None:
    """Model families define an RMS norm differently, so a norm is replaced only if the kernel gives its result."""
    for norm in model.modules():
        weight, epsilon = getattr(norm, "weight", None), getattr(norm, "variance_epsilon", None)
        is_plain = type(norm).__name__.endswith("RMSNorm") and "forward" not in vars(norm)
        if not is_plain or weight is None or weight.ndim != 1 or epsilon is None:
            continue
        fused = partial(_rms_norm, norm, epsilon)
        probe = torch.linspace(-1, 3, len(weight)).to(weight)[None, None]
        if torch.allclose(fused(probe), norm(probe), rtol=4 * torch.finfo(weight.dtype).eps, atol=1e-6):
            norm.forward = fused


def _rms_norm(norm: nn.Module, epsilon: float, hidden_states: Tensor) -> Tensor:
    weight = norm.get_parameter("weight")
    if hidden_states.dtype != weight.dtype:  # the kernel needs both in the same precision
        result: Tensor = type(norm).forward(norm, hidden_states)
        return result
    return nn.functional.rms_norm(hidden_states, weight.shape, weight, epsilon)
