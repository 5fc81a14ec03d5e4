"""Retrieval keys: which questions call for a skill."""

from collections.abc import Sequence
from functools import cache, cached_property

import numpy as np

from agentmem_compilers.models.runtime import Runtime
from agentmem_compilers.skill.prompts import everyday_prompts, hard_negative_prompts
from agentmem_stores.artifact import Array
from agentmem_stores.skill_file import MAX_KEY_WIDTH
from agentmem_stores.sources.skills import SkillSource

_DESCRIPTION_SHARE = 0.15
_DEVIATIONS = 3.25
_SHARE_OF_TYPICAL = 0.45
_ABOVE_ANY_COSINE = 2.0


class KeySpace:
    """Embeds questions as unit vectors, with the encoder or as the model's mean hidden state."""

    def __init__(self, runtime: Runtime, use_encoder: bool) -> None:
        self._runtime, self._use_encoder = runtime, use_encoder

    def load(self) -> None:
        """Load the embedding model now, so that the time of the first answer does not include loading."""
        self.embed(["ready"])

    @cached_property
    def width(self) -> int:
        return int(self.embed(["ready"]).shape[1])

    def embed(self, texts: Sequence[str]) -> Array:
        """Return unit vectors [N, at most 1,024]."""
        if self._use_encoder:
            vectors = self._runtime.encoder.queries(texts)
        else:
            from agentmem_compilers.models.embedding.pooling import mean_hidden_states

            vectors = mean_hidden_states(self._runtime.decoder, texts, self._runtime.progress)
        return _unit(vectors @ _projection(vectors.shape[1]) if vectors.shape[1] > MAX_KEY_WIDTH else vectors)

    def key(self, skill: SkillSource, prompts: Sequence[str]) -> tuple[Array, float]:
        """Return the skill's key, and the cosine with it from which the skill applies.

        The key is the direction from unrelated questions to this skill's prompts. The threshold lies well above the
        cosines of unrelated questions, and at least part of the way to those of the skill's prompts.
        """
        positives = self.embed([skill.description, *(prompts or [skill.description])])
        centre = _DESCRIPTION_SHARE * positives[0] + (1 - _DESCRIPTION_SHARE) * positives[1:].mean(axis=0)
        key = _unit(centre - self._negatives.mean(axis=0))
        negative_cosines = self._negatives @ key
        median = np.median(negative_cosines)
        deviation = 1.4826 * np.median(np.abs(negative_cosines - median))  # robust to a few on the skill's topic
        margin = max(_DEVIATIONS * deviation, _SHARE_OF_TYPICAL * (np.median(positives[1:] @ key) - median))
        if skill.always_on:
            return key, -_ABOVE_ANY_COSINE
        return key, float(median + margin) if skill.pickable else _ABOVE_ANY_COSINE

    @cached_property
    def _negatives(self) -> Array:
        return self.embed(everyday_prompts() + hard_negative_prompts())


@cache
def _projection(width: int) -> Array:
    """Return a fixed random projection, which nearly preserves cosines."""
    return np.random.RandomState(0).standard_normal((width, MAX_KEY_WIDTH)).astype(np.float32)


def _unit(vectors: Array) -> Array:
    unit: Array = vectors / np.maximum(np.linalg.norm(vectors, axis=-1, keepdims=True), 1e-12)
    return unit
