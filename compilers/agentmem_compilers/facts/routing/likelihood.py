"""The default router's maths: how likely the model finds a fact's answer, behind a screen that costs nothing.

    need = sigmoid(a logit P(answer | question, the fact's first words) + b)        a, b: fitted to the probed facts

P takes one forward pass. The screen is a ridge head on the encoder's vectors, which the store has already. It passes
on the facts that the model is likeliest to know, and the others are stored without that pass.
"""

from dataclasses import dataclass
from itertools import product

import numpy as np

from agentmem_compilers.facts.routing.cascade import (
    ANSWER_PROBABILITY,
    SURPRISE,
    RouterHead,
    least_retained,
    logistic_fit,
    logit,
    sigmoid,
)
from agentmem_stores.artifact import Array

_STORAGE_PENALTIES = np.linspace(0, 0.5, 51)
_PASSED_SHARES = np.linspace(0.3, 1, 15)
_PASS_COST = 0.125  # eight forward passes are worth one more fact dropped


@dataclass(frozen=True)
class Labelled:
    """Probed facts: their encoder `vectors` [N, K], the model's `features` [N, F], and `need` and `stale` [N].

    `is_typical` [N] marks those that no router chose. Only they show how many facts a threshold would drop.
    """

    vectors: Array
    features: Array
    need: Array
    stale: Array
    is_typical: Array


@dataclass(frozen=True)
class Thresholds:
    """A fact passes the screen at a need of `escalation_penalty` or less, and is dropped at `storage_penalty` or less.

    `dropped` and `escalated` are the shares that they reach on the typical facts. `retained` is a lower bound.
    """

    storage_penalty: float
    escalation_penalty: float
    retained: float
    dropped: float
    escalated: float


class LikelihoodRouter:
    """`policy` drops the most facts, for the fewest passes, that keeps `retain`. A given `storage_penalty` is fixed."""

    def __init__(self, labelled: Labelled, retain: float, storage_penalty: float | None) -> None:
        probability = labelled.features[:, ANSWER_PROBABILITY]
        self._curve = logistic_fit(logit(probability), labelled.need)
        self._head = RouterHead(labelled.features, labelled.need, labelled.stale)
        # A probe says only yes or no, so the probability adds finer grades for the screen to learn from.
        graded = (labelled.need + 1 - probability) / 2
        self._screen = RouterHead(_as_features(labelled.vectors), graded, labelled.stale)
        screened, need = self._screen.held_out[labelled.is_typical], self._need(probability[labelled.is_typical])
        cuts = [*np.quantile(screened, _PASSED_SHARES[:-1]).tolist(), 1.0]
        penalties = _STORAGE_PENALTIES.tolist() if storage_penalty is None else [storage_penalty]
        self.policy = max(
            (_thresholds(penalty, cut, screened, need) for penalty, cut in product(penalties, cuts)),
            key=lambda policy: (
                storage_penalty is not None or min(policy.retained, retain),
                policy.dropped - _PASS_COST * policy.escalated,
            ),
        )

    def screen(self, vectors: Array) -> tuple[Array, Array, Array]:
        """Return each fact's need [N], whether [N] the model holds another answer, and whether [N] the fact passes."""
        need, stale = self._screen.predict(_as_features(vectors))
        return need, stale, need <= self.policy.escalation_penalty

    def predict(self, features: Array) -> tuple[Array, Array]:
        """Return each fact's need [N], and whether [N] the model holds another answer."""
        return self._need(features[:, ANSWER_PROBABILITY]), self._head.predict(features)[1]

    def _need(self, probability: Array) -> Array:
        return sigmoid(np.polyval(self._curve, logit(probability)))


def _thresholds(storage_penalty: float, cut: float, screened: Array, need: Array) -> Thresholds:
    passed = screened <= cut
    dropped = passed & (need <= storage_penalty)
    return Thresholds(storage_penalty, cut, least_retained(need, dropped), dropped.mean(), passed.mean())


def _as_features(vectors: Array) -> Array:
    """Put vectors [N, K] where a head expects a hidden state: [N, SURPRISE + K]."""
    return np.pad(vectors, ((0, 0), (SURPRISE, 0)))
