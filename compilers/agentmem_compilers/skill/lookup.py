"""Finding the passages of a hybrid skill that a conversation calls for."""

import re
from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from agentmem_compilers.skill.keys import KeySpace
from agentmem_compilers.skill.outline import Part
from agentmem_stores.skill_text import SkillText
from agentmem_stores.sources.questions import Question

_MAX_PASSAGES, _MIN_SCORE, _MAX_GAP_TO_BEST = 2, 0.25, 0.1
_CODE_BONUS, _WORD_BONUS, _EARLIER_TURNS_PENALTY = 0.5, 0.1, 0.1
_WORD = re.compile(r"\w+(?:[-.]\w+)*")


def skill_text(keys: KeySpace, parts: Sequence[Part], always: str = "") -> SkillText:
    texts = tuple(part.text for part in parts)
    vectors = keys.embed(texts).astype(np.float16).astype(np.float32) if texts else np.zeros((0, 0))  # as stored
    return SkillText(always, texts, tuple(part.place for part in parts), vectors)


class Lookup:
    """Ranks passages by cosine, plus a bonus for each rare word that they share with the question.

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
        for pair in queries:
            last, whole = (self.text.vectors @ vectors[query] + self._bonus(query) for query in pair)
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
