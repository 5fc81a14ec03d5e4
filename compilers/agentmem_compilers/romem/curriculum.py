"""The minimum-gain curriculum: who takes part in an episode.

    weight = exp(-strength * standardised running gain) * (1 + distance to the nearest model already drawn)

Distance is one less the cosine of two profiles. At a strength of 0, both terms are left out.
"""

import random
from collections.abc import Mapping, Sequence

import numpy as np

from agentmem_stores.artifact import Array

_NEW_SHARE = 0.5
_LEAST_SPREAD = 0.05  # gains closer than this are noise, which standardising must not blow up


def draw(count: int, gains: Mapping[str, float], profiles: Array, strength: float, chance: random.Random) -> list[str]:
    """`count` ids. `profiles` [N, K] are unit vectors, in the order of `gains`."""
    values, drawn = np.array([*gains.values()]), list[int]()
    weights = np.exp(-strength * (values - values.mean()) / max(values.std(), _LEAST_SPREAD))
    for _ in range(count):
        distance = 1 - (profiles @ profiles[drawn].T).max(axis=1) if drawn and strength else 0
        drawn += chance.choices(range(len(values)), (weights * (1 + distance)).tolist())
    return [[*gains][row] for row in drawn]


def updated(gains: Mapping[str, float], seen: Mapping[str, Sequence[float]]) -> dict[str, float]:
    """`seen` has the gains of a round's episodes, for each model that took part in them."""
    return {
        id: gain + _NEW_SHARE * (float(np.mean(seen[id])) - gain) if seen.get(id) else gain
        for id, gain in gains.items()
    }
