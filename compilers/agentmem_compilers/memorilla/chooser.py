"""The hybrid's chooser: for each question, it picks the cheapest mode that is likely to give a right answer.

For each mode, a logistic regression predicts a right answer from features of the search. The choice maximises that
probability minus a price for each memory token.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from agentmem_stores.artifact import Array
from agentmem_stores.collection.reading import Hit

CHOOSER_MODES = ("soft", "passage", "rag", "sentence")
"""Soft tokens, or as text the best passage, several passages, or their best sentence."""

FEATURE_HITS = 3

MIN_QUESTIONS = 16
_DEFAULT_TOKEN_PRICE = 0.0001
_PENALTY = 4.0
_INTERCEPT_PENALTY = 0.1
_NEWTON_STEPS = 25
_LENGTH = 0  # the place of the passage's log length among the features
_LENGTH_MARGIN = math.log(1.5)


def features(hits: Sequence[Hit], attention: Sequence[float], grounding: float) -> list[float]:
    """What the chooser knows of a question [F]. `attention` and `grounding` say how sure the module is."""
    best, second = hits[0], hits[min(1, len(hits) - 1)]
    nearest_other = max((hit.cosine for hit in hits[1:FEATURE_HITS]), default=best.cosine)
    length = math.log(1 + best.passage.tokens)
    return [length, best.cosine, best.cosine - nearest_other, best.score - second.score, max(attention), grounding]


@dataclass(frozen=True)
class Chooser:
    """`weights` [modes, F + 1] apply to standardised features and a constant.

    `mean`, `spread` and `highest` [F] are statistics of the features that the chooser was fitted on.
    """

    mean: Array
    spread: Array
    highest: Array
    weights: Array

    @classmethod
    def fit(cls, rows: Array, correct: Array) -> "Chooser":
        """Fit on the questions' features [Q, F], and on whether each mode answered them rightly [Q, modes]."""
        mean, spread = rows.mean(axis=0), np.maximum(rows.std(axis=0), 0.02)
        inputs = _with_constant((rows - mean) / spread)
        return cls(
            mean, spread, rows.max(axis=0), np.stack([_logistic_regression(inputs, column) for column in correct.T])
        )

    def choose(self, row: Sequence[float], tokens: Mapping[str, float], token_price: float | None) -> str:
        """Pick a mode from one question's features. `tokens` has the cost of each mode that may be picked."""
        # No mode was measured on a passage this long, so the one that leaves out the least is taken.
        if row[_LENGTH] > self.highest[_LENGTH] + _LENGTH_MARGIN:
            return "rag"
        price = _DEFAULT_TOKEN_PRICE if token_price is None else token_price
        standardised = np.clip((np.array([row]) - self.mean) / self.spread, -3, 3)
        probabilities = _sigmoid(self.weights @ _with_constant(standardised)[0])
        chances = dict(zip(CHOOSER_MODES, probabilities, strict=False))  # a stored chooser may lack the last mode
        return max((mode for mode in chances if mode in tokens), key=lambda mode: chances[mode] - price * tokens[mode])

    def tensors(self) -> dict[str, Array]:
        return {f"chooser.{name}": array.astype(np.float32) for name, array in vars(self).items()}

    @classmethod
    def stored(cls, tensors: Mapping[str, Array]) -> "Chooser | None":
        arrays = {
            name.removeprefix("chooser."): array for name, array in tensors.items() if name.startswith("chooser.")
        }
        return cls(**arrays) if arrays else None


def _logistic_regression(inputs: Array, outcomes: Array) -> Array:
    penalty = np.diag([_PENALTY] * (inputs.shape[1] - 1) + [_INTERCEPT_PENALTY])
    weights = np.zeros(inputs.shape[1])
    for _ in range(_NEWTON_STEPS):
        probabilities = _sigmoid(inputs @ weights)
        curvature = (inputs.T * probabilities * (1 - probabilities)) @ inputs + penalty
        weights -= np.linalg.solve(curvature, inputs.T @ (probabilities - outcomes) + penalty @ weights)
    return weights


def _with_constant(rows: Array) -> Array:
    return np.column_stack([rows, np.ones(len(rows))])


def _sigmoid(values: Array) -> Array:
    probabilities: Array = 0.5 * (1 + np.tanh(values / 2))
    return probabilities
