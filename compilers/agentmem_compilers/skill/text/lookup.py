"""Retrieval: the key that says which questions call for a skill, and finding the passages of a hybrid one."""

import re
from collections import defaultdict
from collections.abc import Sequence
from functools import cache, cached_property

import numpy as np

from agentmem_compilers.models.embedding.calibration import Calibration, calibrated, unit
from agentmem_compilers.models.everyday import everyday_prompts
from agentmem_compilers.models.runtime import Runtime
from agentmem_compilers.skill.text.outline import Part
from agentmem_compilers.skill.text.prompts import hard_negative_prompts
from agentmem_stores.artifact import Array
from agentmem_stores.skill_file import MAX_KEY_WIDTH, SkillText
from agentmem_stores.sources.questions import Question
from agentmem_stores.sources.skills import SkillSource

_DESCRIPTION_SHARE = 0.15  # of a key; the rest comes from the prompts
_DEVIATIONS = 3.25  # how far a threshold lies above the cosines of unrelated questions
_SHARE_OF_TYPICAL = 0.45  # of the way from those to the cosines of the skill's prompts
_ABOVE_ANY_COSINE = 2.0

_MAX_PASSAGES = 2
_MIN_SCORE = 0.25
_MAX_GAP_TO_BEST = 0.1
_CODE_BONUS = 0.5
_WORD_BONUS = 0.1
_EARLIER_TURNS_PENALTY = 0.1
_WORD = re.compile(r"\w+(?:[-.]\w+)*")


class KeySpace:
    """Embeds questions as unit vectors, with the encoder or as the model's mean hidden state."""

    def __init__(self, runtime: Runtime, use_encoder: bool) -> None:
        self._runtime, self.use_encoder = runtime, use_encoder

    def load(self) -> None:
        """Load the embedding model now, so that the time of the first answer does not include loading."""
        self.embed(["ready"])

    @cached_property
    def width(self) -> int:
        return int(self.embed(["ready"]).shape[1])

    def embed(self, texts: Sequence[str]) -> Array:
        """Return unit vectors [N, at most 1,024]."""
        if self.use_encoder:
            vectors = self._runtime.encoder.queries(texts)
        else:
            from agentmem_compilers.models.embedding.encoder import mean_hidden_states

            vectors = mean_hidden_states(self._runtime.decoder, texts, self._runtime.progress)
        return unit(vectors @ _projection(vectors.shape[1]) if vectors.shape[1] > MAX_KEY_WIDTH else vectors)

    def key(self, skill: SkillSource, prompts: Sequence[str]) -> tuple[Array, float]:
        """Return the skill's key, and the cosine with it from which the skill applies.

        The key is the direction from unrelated questions to this skill's prompts. The threshold lies well above the
        cosines of unrelated questions, and at least part of the way to those of the skill's prompts.
        """
        positives = self.embed([skill.description, *(prompts or [skill.description])])
        centre = _DESCRIPTION_SHARE * positives[0] + (1 - _DESCRIPTION_SHARE) * positives[1:].mean(axis=0)
        key = unit(centre - self.unrelated.mean(axis=0))
        negative_cosines = self.unrelated @ key
        median = np.median(negative_cosines)
        deviation = 1.4826 * np.median(np.abs(negative_cosines - median))  # robust to a few on the skill's topic
        margin = max(_DEVIATIONS * deviation, _SHARE_OF_TYPICAL * (np.median(positives[1:] @ key) - median))
        if skill.always_on:
            return key, -_ABOVE_ANY_COSINE
        return key, float(median + margin) if skill.pickable else _ABOVE_ANY_COSINE

    @cached_property
    def scale(self) -> Calibration:
        identity = self._runtime.files("encoder" if self.use_encoder else "model").identity
        return calibrated(("keys", identity.fingerprint), self.embed, self.embed)

    @cached_property
    def unrelated(self) -> Array:
        """The vectors of bundled questions that are on no skill's topic."""
        return self.embed(everyday_prompts() + hard_negative_prompts())


@cache
def _projection(width: int) -> Array:
    """Return a fixed random projection, which nearly preserves cosines."""
    return np.random.RandomState(0).standard_normal((width, MAX_KEY_WIDTH)).astype(np.float32)


def skill_text(keys: KeySpace, parts: Sequence[Part], always: str = "") -> SkillText:
    texts = tuple(part.text for part in parts)
    vectors = keys.embed(texts).astype(np.float16).astype(np.float32) if texts else np.zeros((0, 0))  # as stored
    return SkillText(always, texts, tuple(part.place for part in parts), vectors)


class Lookup:
    """Ranks passages by calibrated cosine, plus a bonus for each rare word that they share with the question.

    The bonus is needed because an encoder cannot tell the codes E-204 and E-240 apart.
    """

    def __init__(self, text: SkillText, keys: KeySpace) -> None:
        self.text, self._keys = text, keys
        self._rows: defaultdict[str, list[int]] = defaultdict(list)
        for row, passage in enumerate(text.passages):
            for word in _words(passage):
                self._rows[word].append(row)

    def find(self, questions: Sequence[Question]) -> list[list[int]]:
        """Return each question's passage numbers, best first. Earlier turns count too, for the sake of follow-ups."""
        if not (self.text.passages and questions):
            return [[] for _ in questions]
        queries = [(question.text, " ".join(reversed(question.user_turns))) for question in questions]
        distinct = list(dict.fromkeys(text for pair in queries for text in pair))
        vectors, found = dict(zip(distinct, self._keys.embed(distinct), strict=True)), []
        relevance = self._keys.scale.relevance
        for pair in queries:
            last, whole = (relevance(vectors[query], self.text.vectors) + self._bonus(query) for query in pair)
            scores = np.maximum(last, whole - _EARLIER_TURNS_PENALTY)  # [N]
            threshold = max(_MIN_SCORE, scores.max() - _MAX_GAP_TO_BEST)
            found.append(
                [int(row) for row in np.argsort(-scores, kind="stable")[:_MAX_PASSAGES] if scores[row] >= threshold]
            )
        return found

    def context(self, rows: Sequence[int]) -> str:
        return "\n\n".join(self.text.passages[row] for row in rows)

    def _bonus(self, question: str) -> np.ndarray:
        bonus = np.zeros(len(self.text.passages))
        for word in sorted(_words(question) & self._rows.keys()):
            is_code = len(word) > 2 and not word.isalpha() and not word.isdigit()
            bonus[self._rows[word]] += (_CODE_BONUS if is_code else _WORD_BONUS) / len(self._rows[word])
        return bonus


def _words(text: str) -> set[str]:
    return {word for word in _WORD.findall(text.casefold()) if len(word) > 3 or not word.isalpha()}
