"""The minimum-gain curriculum: which models take part in an episode.

    weight = exp(-strength * standardised running gain) * (1 + distance to the nearest model already drawn)

Distance is one less the cosine of two profiles. At a strength of 0, both terms are left out.
"""

import random
from collections.abc import Mapping, Sequence

import numpy as np

from agentmem_stores.artifact import Array

_SMOOTHING = 0.5
_MIN_SPREAD = 0.05  # gains closer than this are noise, which standardising must not blow up


def draw(count: int, gains: Mapping[str, float], profiles: Array, strength: float, rng: random.Random) -> list[str]:
    """Draw `count` model ids, with replacement. `profiles` [N, K] are unit vectors, in the order of `gains`."""
    values, drawn = np.array([*gains.values()]), list[int]()
    weights = np.exp(-strength * (values - values.mean()) / max(values.std(), _MIN_SPREAD))
    for _ in range(count):
        distance = 1 - (profiles @ profiles[drawn].T).max(axis=1) if drawn and strength else 0
        drawn += rng.choices(range(len(values)), (weights * (1 + distance)).tolist())
    return [[*gains][row] for row in drawn]


def updated(gains: Mapping[str, float], episode_gains: Mapping[str, Sequence[float]]) -> dict[str, float]:
    """The running gains after a round. `episode_gains` has, for each model, those of the episodes that it was in."""
    return {
        id: gain + _SMOOTHING * (float(np.mean(episode_gains[id])) - gain) if episode_gains.get(id) else gain
        for id, gain in gains.items()
    }
