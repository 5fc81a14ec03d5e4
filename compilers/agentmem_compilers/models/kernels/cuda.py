"""Quicker kernels for a frozen model on a GPU: RMS norms as one kernel each, and attention for a decoding step."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface

_ONE_TOKEN = "agentmem_one_token"


def one_token_attention(
    module: nn.Module, query: Tensor, keys: Tensor, values: Tensor, mask: Tensor, scaling: float | None = None, **_: Any
) -> tuple[Tensor, None]:
    """Attend from a query [B, H, 1, E] to keys and values [B, G, T, E], under an additive mask [B, 1, 1, T].

    Given a mask, torch's fused kernel reads all T columns in one block for each head, which leaves most of a card idle
    when rows are few and long. Plain products use all of it. The scores are in fp32, as in the fused kernel.
    """
    rows, heads, width = len(query), query.shape[1], query.shape[3]
    grouped = query.reshape(rows * keys.shape[1], -1, width)  # [B * G, H / G, E]
    widened: dict[str, Any] = {} if query.dtype == torch.float32 else {"out_dtype": torch.float32}
    scores = torch.bmm(grouped, keys.flatten(end_dim=1).mT, **widened).unflatten(0, (rows, -1))  # [B, G, H / G, T]
    weights = torch.add(mask, scores, alpha=scaling or width**-0.5).softmax(dim=-1)
    return (weights.to(values.dtype) @ values).reshape(rows, 1, heads, -1), None


@contextmanager
def attending_from_one_token(config: Any) -> Iterator[None]:
    """Only the fused kernel is replaced. A model that does without it has more to compute, such as a cap on scores."""
    AttentionInterface.register(_ONE_TOKEN, one_token_attention)
    usual = config._attn_implementation
    config._attn_implementation = _ONE_TOKEN if usual == "sdpa" else usual
    try:
        yield
    finally:
        config._attn_implementation = usual


@torch.no_grad()
def use_fused_norms(model: nn.Module) -> None:
    """Run each RMS norm as one kernel, where the model's own code launches seven or more.

    Model families define the norm differently, so one is replaced only if the kernel gives its result.
    """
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
