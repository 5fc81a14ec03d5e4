"""SOAP (Vyas et al., 2024): Adam, run in the eigenbasis of the gradients' row and column covariances.

A skill's matrices are tiny beside the frozen model, so the rotations cost almost nothing, and they save many steps.
"""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

_STEPS_BETWEEN_BASES = 4
_LARGEST_ROTATED_SIDE = 512
_EPSILON = 1e-8


class Soap(torch.optim.Optimizer):
    """A matrix is not rotated along an axis longer than 512, and a tensor that is not a matrix gets plain Adam."""

    def __init__(self, params: Iterable[Any], lr: float = 1e-3, betas: tuple[float, float] = (0.9, 0.95)) -> None:
        super().__init__(params, {"lr": lr, "betas": betas})

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        for group in self.param_groups:
            for parameter in group["params"]:
                if parameter.grad is not None:
                    parameter -= group["lr"] * _direction(parameter.grad, self.state[parameter], *group["betas"])


def _direction(gradient: Tensor, state: dict[str, Tensor], momentum: float, decay: float) -> Tensor:
    sides = [side for side in range(2) if gradient.ndim == 2 and gradient.shape[side] <= _LARGEST_ROTATED_SIDE]
    if not state:
        state |= {"step": torch.zeros(()), "mean": torch.zeros_like(gradient), "square": torch.zeros_like(gradient)}
        for side in sides:
            identity = torch.eye(gradient.shape[side], device=gradient.device)
            state |= {f"covariance{side}": torch.zeros_like(identity), f"basis{side}": identity}
    step = int(state["step"].add_(1))

    def rotated(matrix: Tensor, *, back: bool = False) -> Tensor:
        for side in sides:
            basis = state[f"basis{side}"].T if back else state[f"basis{side}"]
            matrix = matrix @ basis if side else basis.T @ matrix
        return matrix

    state["mean"].lerp_(gradient, 1 - momentum)
    state["square"].lerp_(rotated(gradient).square(), 1 - decay)
    size = (state["square"] / (1 - decay**step)).sqrt() + _EPSILON
    direction = rotated(rotated(state["mean"]) / (1 - momentum**step) / size, back=True)
    for side in sides:
        state[f"covariance{side}"].lerp_(gradient.T @ gradient if side else gradient @ gradient.T, 1 - decay)
        if step % _STEPS_BETWEEN_BASES == 0:
            basis = torch.linalg.eigh(state[f"covariance{side}"].cpu().double()).eigenvectors.to(gradient).contiguous()
            overlap = (basis.T @ state[f"basis{side}"]).square()  # carries the variances over to the new basis
            state["square"] = state["square"] @ overlap.T if side else overlap @ state["square"]
            state[f"basis{side}"] = basis
    return direction
