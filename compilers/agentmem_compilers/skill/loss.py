"""The objective, and fidelity. A token's shift is its log-probability with the skill minus without."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

_HELPED_SHIFT = 0.1  # nats; a token with a smaller shift counts as not helped by the skill
_MAX_EXTRA_WEIGHT = 4.0
_SHIFT_WEIGHT, _ANCHOR_WEIGHT = 0.5, 0.1


@dataclass(frozen=True)
class Scores:
    """Log-probabilities [T, K] of the teacher's likeliest tokens. Column 0 is the token that the teacher wrote."""

    student: Tensor  # with the memory
    teacher: Tensor  # with the skill as text
    base: Tensor  # with neither

    @property
    def shift(self) -> Tensor:
        return self.teacher[:, 0] - self.base[:, 0]


def joined(parts: Sequence[Scores]) -> Scores:
    return Scores(*(torch.cat([getattr(part, name) for part in parts]) for name in ("student", "teacher", "base")))


def skill_loss(scores: Scores) -> Tensor:
    """KL to the teacher, weighted towards the tokens that the skill helped.

    On those tokens the student must also reach the teacher's shift. On the others it must stay near the base model.
    """
    helped = scores.shift > _HELPED_SHIFT  # [T]
    weight = token_weights(scores.shift)
    missing_shift = (scores.shift - (scores.student[:, 0] - scores.base[:, 0])).clamp(min=0)
    per_token = divergence(scores.teacher, scores.student) + torch.where(
        helped, _SHIFT_WEIGHT * missing_shift, _ANCHOR_WEIGHT * divergence(scores.base, scores.student)
    )
    return (weight * per_token).sum() / weight.sum()


def token_weights(shift: Tensor) -> Tensor:
    return 1 + shift.clamp(0, _MAX_EXTRA_WEIGHT)


def fidelity(scores: Scores) -> float:
    """The share of the divergence between the text skill and the bare model that the memory removes, 0 to 1."""
    effect = float(divergence(scores.teacher, scores.base).sum())
    residual = float(divergence(scores.teacher, scores.student).sum())
    return min(1.0, max(0.0, 1 - residual / effect)) if effect > 0 else 0.0


def divergence(target: Tensor, other: Tensor) -> Tensor:
    """KL(target || other) by position, [T, K] to [T], with all other tokens as one more outcome."""
    target, other = _with_rest(target), _with_rest(other)
    return (target.exp() * (target - other)).sum(dim=-1)


def _with_rest(logprobs: Tensor) -> Tensor:
    rest = (1 - logprobs.exp().sum(dim=-1, keepdim=True)).clamp(min=1e-6)
    return torch.cat([logprobs, rest.log()], dim=-1)
