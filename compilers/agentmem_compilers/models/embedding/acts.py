"""Guessing a sentence's speech act, such as a question or a standing instruction, from the encoder's vectors.

A sentence's vector says mostly what it is about. Its act shows in how it starts and ends, so those tokens' vectors
are added, which need no pass of the encoder. Kernel ridge regression on the examples in `acts.toml` gives the scores:

    x = unit([sentence, mean of its tokens, first token, mean of the first three, last token])
    scores(x) = exp(X x - 1) (exp(X X^T - 1) + ridge I)^-1 Y          with Y the examples' acts, one-hot
"""

import tomllib
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from importlib.resources import files
from typing import TYPE_CHECKING, Self

import numpy as np
import safetensors.numpy

from agentmem_compilers.models.embedding.calibration import unit
from agentmem_stores.artifact import Array
from agentmem_stores.cache import Cache
from agentmem_stores.hashing import content_hash

if TYPE_CHECKING:
    from agentmem_compilers.models.embedding.encoder import Encoder

STATEMENT = "statement"
QUESTION = "question"  # or a request that holds for one reply
CHATTER = "chatter"
INSTRUCTION = "instruction"  # one that is meant to hold from then on
FORGET = "forget"
VITAL = "vital"  # the speaker's own allergy, diet or condition

_SURE = 0.5
_RIDGE = 0.05
_SPANS = (slice(None), slice(1), slice(3), slice(-1, None))


@dataclass(frozen=True)
class Acts:
    """`examples` are features [N, F], and `weights` are [N, acts]. `typical` has each act's mean vector [width]."""

    encoder: "Encoder"
    typical: dict[str, Array]
    centre: Array
    examples: Array
    weights: Array

    @classmethod
    def fitted(cls, encoder: "Encoder", prompt: str, key: object) -> Self:
        """`key` names the encoder in the cache."""
        by_act: dict[str, str] = tomllib.loads(files(__package__).joinpath("acts.toml").read_text("utf-8"))
        acts, texts = zip(*((act, line) for act, lines in by_act.items() for line in lines.splitlines()), strict=True)
        cache, name = Cache("calibrations"), content_hash(key, prompt, texts)
        if stored := cache.get(name):
            vectors = safetensors.numpy.load(stored)["vectors"]
        else:
            vectors = encoder.fitted_documents(texts, prompt, 32)
            with suppress(OSError):
                cache.put(name, safetensors.numpy.save({"vectors": vectors}))
        targets = np.equal.outer(acts, [*by_act])  # [N, acts]
        typical = {act: unit(vectors[rows].mean(axis=0)) for act, rows in zip(by_act, targets.T, strict=True)}
        centre = vectors.mean(axis=0)
        examples = _features(encoder, texts, vectors - centre)
        kernel = np.exp(examples @ examples.T - 1) + _RIDGE * np.eye(len(texts))
        return cls(encoder, typical, centre, examples, np.linalg.solve(kernel, targets))

    def scores(self, texts: Sequence[str], vectors: Sequence[Array]) -> list[dict[str, float]]:
        """For each text and its vector [width], how likely each act is, from about 0 to 1."""
        if not texts:
            return []
        features = _features(self.encoder, texts, np.stack(vectors) - self.centre)
        rows = np.exp(features @ self.examples.T - 1) @ self.weights
        return [dict(zip(self.typical, row, strict=True)) for row in rows.tolist()]

    def of(self, texts: Sequence[str], vectors: Sequence[Array]) -> list[str | None]:
        """Each text's act, or None if that is in doubt."""
        best = (max(scores.items(), key=lambda pair: pair[1]) for scores in self.scores(texts, vectors))
        return [act if score >= _SURE else None for act, score in best]


def _features(encoder: "Encoder", texts: Sequence[str], vectors: Array) -> Array:
    spans = np.array([[tokens[span].sum(axis=0) for span in _SPANS] for tokens in encoder.token_vectors(texts)])
    return unit(np.hstack([unit(vectors), unit(spans).reshape(len(texts), -1)]))
