"""The cascade's maths.

A fact's `need` is the share of its probes that the model misses. Writing it earns need - storage penalty, and dropping
it earns 0. Each model has a head that predicts need. The gate predicts what the large head's action earns over the
small head's, and escalates where that exceeds the escalation penalty.
"""

from dataclasses import dataclass
from itertools import product

import numpy as np

from agentmem_stores.artifact import Array

CURVE_POINTS = 16
SURPRISE = CURVE_POINTS + 9
"""The number of features that come before the hidden state."""
ANSWER_PROBABILITY = CURVE_POINTS + 6
"""Which feature is the probability of the answer."""
MOST_ESCALATED = 0.3

# The values that a fit chooses among.
_RIDGES = np.logspace(-1, 3.5, 10)
_HIDDEN_WEIGHTS = (0.3, 1.5, 5.0)
_STORAGE_PENALTIES = np.linspace(0, 0.5, 26)
_ESCALATION_PENALTIES = (0.0, 0.0005, 0.001, 0.002, 0.003, 0.005, 0.008, 0.012, 0.02, 0.04, 1.0)

_GATE_CENTRES = np.linspace(-2, 5, 8)
_ESCALATION_COST = 0.05  # twenty escalations are worth one more fact dropped
_RESCUED = 0.85  # storing a fact brings the right answer to about this share of the questions that need it
# The share of dropped facts that do not come back for their question. The most measured is 7 %, so this is cautious.
_STAYS_AWAY = 0.3
_Z_SCORE = 1.645  # for a bound that holds 95 % of the time


class RouterHead:
    """Ridge regression on features [N, F], then a logistic curve, since regression shrinks toward the mean.

    `held_out` [N] is each fact's need as predicted from all the others, which has a closed form.
    """

    def __init__(self, features: Array, need: Array, stale: Array) -> None:
        self._mean, spread = features.mean(axis=0), features.std(axis=0) + 1e-3
        targets = np.stack([need, stale], axis=1).astype(np.float64)  # [N, 2]
        self._base, best = targets.mean(axis=0), np.inf
        for weight in _HIDDEN_WEIGHTS:
            scale = 1 / spread  # the curve and the hidden state each count as one block, beside the answer's features
            scale[:CURVE_POINTS] /= np.sqrt(CURVE_POINTS)
            scale[SURPRISE:] *= weight / np.sqrt(len(scale) - SURPRISE)
            rows = ((features - self._mean) * scale).astype(np.float64)
            values, vectors = np.linalg.eigh(rows @ rows.T + 1)  # the 1 is an intercept, held out like the rest
            for ridge in _RIDGES:
                dual = vectors @ (vectors.T @ (targets - self._base) / (values + ridge)[:, None])  # [N, 2]
                missed = dual[:, 0] / (vectors**2 @ (1 / (values + ridge)))
                if (error := np.mean(missed**2)) < best:
                    best, scores = error, need - missed
                    self._weights, self._offset = scale[:, None] * (rows.T @ dual), dual.sum(axis=0)
        self._curve = logistic_fit(scores, need)
        self.held_out = sigmoid(np.polyval(self._curve, scores))

    def predict(self, features: Array) -> tuple[Array, Array]:
        """Return each fact's need [N], and whether [N] the model would mostly miss it by giving an outdated answer."""
        score, stale = ((features - self._mean) @ self._weights + self._offset + self._base).T
        return sigmoid(np.polyval(self._curve, score)), stale > score / 2


@dataclass(frozen=True)
class CascadePolicy:
    """The two penalties and the gate fitted for them.

    `dropped` and `escalated` are the shares that the policy reaches on held-out labels. `retained` is a lower bound.
    """

    storage_penalty: float
    escalation_penalty: float
    gate: Array
    retained: float
    dropped: float
    escalated: float

    def escalates(self, small_need: Array) -> Array:
        return np.asarray(_gate_inputs(small_need, self.storage_penalty) @ self.gate > self.escalation_penalty)


def policy_at(storage: float, escalation: float, need: Array, small: Array, large: Array) -> CascadePolicy:
    """Fit the gate for two penalties, from the true need [N] and both heads' held-out predictions [N].

    The predictions must be held out, because heads that had seen a fact would never disagree on it.
    """
    inputs = _gate_inputs(small, storage)
    # Labels are few and coarse, so the large head's own estimate steadies them.
    gain = ((need + large) / 2 - storage) * ((large > storage).astype(float) - (small > storage))
    gate = np.linalg.solve(inputs.T @ inputs + np.eye(inputs.shape[1]), inputs.T @ gain)
    escalated = inputs @ gate > escalation
    predicted = np.where(escalated, large, small)
    dropped = predicted <= storage
    # The best of many policies tends to look good by chance on one of these two estimates, so the worse one counts.
    retained = min(least_retained(estimate, dropped) for estimate in (need, predicted))
    return CascadePolicy(storage, escalation, gate, retained, dropped.mean(), escalated.mean())


def least_retained(need: Array, dropped: Array) -> float:
    """A lower bound on the share of a full store's accuracy that is kept, from N labelled facts' `need` [N].

    Those facts stand for `misses` wrong answers among the `dropped` [N]. The bound is the score interval of that count.
    """
    misses = need[dropped].sum()
    most_misses = misses + _Z_SCORE**2 / 2 + _Z_SCORE * np.sqrt(misses + _Z_SCORE**2 / 4) if dropped.any() else 0
    right_with_all = len(need) - (1 - _RESCUED) * need.sum()
    return float(1 - _STAYS_AWAY * _RESCUED * most_misses / right_with_all)


def best_policy(
    retain: float, storage: float | None, escalation: float | None, need: Array, small: Array, large: Array
) -> CascadePolicy:
    """Pick the penalties that are not given, so as to drop the most facts while keeping `retain` of the accuracy."""
    pairs = product(
        _STORAGE_PENALTIES.tolist() if storage is None else [storage],
        _ESCALATION_PENALTIES if escalation is None else [escalation],
    )
    return max(
        (policy_at(*pair, need, small, large) for pair in pairs),
        key=lambda policy: (
            policy.escalated <= MOST_ESCALATED or escalation is not None,
            min(policy.retained, retain),
            policy.dropped - _ESCALATION_COST * policy.escalated,
        ),
    )


def _gate_inputs(need: Array, storage_penalty: float) -> Array:
    """Return [N, centres]: Gaussian bumps over how far the small head's prediction is from changing its action."""
    distance = logit(need) - logit(np.array(storage_penalty))
    return np.asarray(np.exp(-((distance[:, None] - _GATE_CENTRES) ** 2)))


def logistic_fit(scores: Array, need: Array) -> Array:
    """Fit a slope and an intercept by Newton's method. A weak prior keeps them finite when all labels agree."""
    inputs, curve, prior = np.stack([scores, np.ones_like(scores)], axis=1), np.zeros(2), 0.02
    for _ in range(30):
        predicted = sigmoid(inputs @ curve)
        curvature = inputs.T * (predicted * (1 - predicted)) @ inputs + prior * np.eye(2)
        curve += np.linalg.solve(curvature, inputs.T @ (need - predicted) - prior * curve)
    return curve


def sigmoid(values: Array) -> Array:
    return np.asarray(1 / (1 + np.exp(-np.clip(values, -30, 30))))


def logit(shares: Array) -> Array:
    clipped = np.clip(shares, 1e-4, 1 - 1e-4)
    return np.asarray(np.log(clipped / (1 - clipped)))
