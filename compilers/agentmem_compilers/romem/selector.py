"""The default write operator: a note is a step's best few sentences, and rewards teach which those are.

score = features(sentence) · (shared + the writer's own weights)
gain  = Σ the scores of the sentences that a reader got, plus a constant for the episode

The second line is fitted by ridge regression on sampled notes. Its prior picks the sentences nearest to the question.
"""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from agentmem_compilers.metrics import words
from agentmem_compilers.models.runtime import Runtime
from agentmem_compilers.romem.layouts import exchange, quoted, sentences_of
from agentmem_stores.artifact import Array
from agentmem_stores.bank import Entry

# Stored operators have a weight for each, in this order.
FEATURES = (
    "cosine with the question",
    "share of the question's words",
    "share of the action's other words",
    "its paragraph's highest cosine",
    "its paragraph's share of the question's words",
    "is in the paragraph that is best by those two",
    "opens its paragraph",
    "opens that best paragraph",
    "length",
    "is the writer's own answer",
)
SENTENCES = 3
_PRIOR_WEIGHT = 0.1  # of the cosine
_SHARED_RIDGE, _WRITER_RIDGE = 10.0, 40.0  # a writer's own weights need more evidence than the shared ones
_LONG_SENTENCE = 400


@dataclass(frozen=True)
class Candidates:
    """The lines that a step's note may have: its observation's sentences, and last its question and answer."""

    lines: Sequence[str]
    features: Array  # [S, F]

    def note(self, weights: Array, temperature: float, rng: np.random.Generator) -> str:
        scores = self.features @ weights  # [S]
        if temperature:
            scores = scores + temperature * scores.std() * rng.gumbel(size=len(scores))
        return "\n".join(self.lines[row] for row in sorted(np.argsort(-scores, kind="stable")[:SENTENCES]))

    def features_of(self, note: str) -> Array:
        """[F]: the sum over the lines of a note."""
        chosen = set(note.split("\n"))
        return np.asarray(self.features[[line in chosen for line in self.lines]].sum(axis=0))


def candidates_of(runtime: Runtime, entry: Entry) -> Candidates:
    paragraphs = [sentences for line in entry.observation.split("\n") if (sentences := sentences_of(line))]
    lines = [quoted(sentence) for sentences in paragraphs for sentence in sentences]
    features = _sentence_features(runtime, entry, paragraphs) if paragraphs else np.zeros((0, len(FEATURES)))
    if entry.action.strip():
        lines.append(exchange(entry))
        features = np.vstack([features, np.eye(len(FEATURES))[-1]])
    return Candidates(lines, features)


def _sentence_features(runtime: Runtime, entry: Entry, paragraphs: Sequence[Sequence[str]]) -> Array:
    """[S, F]. A word counts for more the fewer of the step's sentences have it."""
    sentences = [sentence for paragraph in paragraphs for sentence in paragraph]
    counts = Counter(word for sentence in sentences for word in set(words(sentence)))
    asked = set(words(entry.question))
    answered = set(words(entry.action)) - asked

    def shares(wanted: set[str], texts: Sequence[str]) -> Array:
        rarity = {word: math.log(1 + len(sentences) / counts[word]) for word in wanted & counts.keys()}
        found = [math.fsum(rarity.get(word, 0) for word in set(words(text))) for text in texts]
        return np.asarray(np.divide(found, math.fsum(rarity.values()) or 1))

    query = runtime.encoder.queries([entry.question or entry.action or sentences[0]])[0]  # [K]
    cosines = runtime.encoder.documents(sentences) @ query  # [S]
    sizes = [*map(len, paragraphs)]
    starts, owner = np.cumsum([0, *sizes[:-1]]), np.repeat(np.arange(len(sizes)), sizes)  # [P], [S]
    highest, covered = np.maximum.reduceat(cosines, starts), shares(asked, [*map(" ".join, paragraphs)])  # [P] each
    in_best, opens = owner == (highest + covered).argmax(), starts[owner] == np.arange(len(sentences))
    columns = [
        cosines,
        shares(asked, sentences),
        shares(answered, sentences),
        highest[owner],
        covered[owner],
        in_best,
        opens,
        opens & in_best,
        np.minimum([len(sentence) / _LONG_SENTENCE for sentence in sentences], 1),
        np.zeros(len(sentences)),
    ]
    return np.stack(columns, axis=1)


def untrained_weights(writers: int) -> Array:
    """[1 + N, F]: the shared weights, and then each writer's own."""
    weights = np.zeros((1 + writers, len(FEATURES)), np.float32)
    weights[0, 0] = _PRIOR_WEIGHT
    return weights


def fitted_weights(features: Array, gains: Array) -> Array:
    """[1 + N, F], from the `features` [R, N, F] that each writer put in each rollout, and its gain [R].

    Both are relative to the mean of their episode.
    """
    prior = untrained_weights(features.shape[1])
    inputs = np.concatenate([features.sum(axis=1, keepdims=True), features], axis=1).reshape(len(gains), prior.size)
    ridge = np.where(np.arange(prior.size) < len(FEATURES), _SHARED_RIDGE, _WRITER_RIDGE)
    change = np.linalg.solve(inputs.T @ inputs + np.diag(ridge), inputs.T @ (gains - inputs @ prior.ravel()))
    return np.asarray(prior + change.reshape(prior.shape), np.float32)
