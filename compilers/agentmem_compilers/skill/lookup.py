"""Finding the passages of a hybrid skill that a conversation calls for."""

import re
from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from agentmem_compilers.skill.keys import KeySpace
from agentmem_compilers.skill.outline import Part
from agentmem_stores.skill_text import SkillText
from agentmem_stores.sources.questions import Question

_MOST, _FLOOR, _BEHIND_THE_BEST = 2, 0.25, 0.1
_CODE_BONUS, _WORD_BONUS, _EARLIER_TURNS_PENALTY = 0.5, 0.1, 0.1
_WORD = re.compile(r"\w+(?:[-.]\w+)*")


def skill_text(keys: KeySpace, parts: Sequence[Part], always: str = "") -> SkillText:
    texts = tuple(part.text for part in parts)
    vectors = keys.embed(texts).astype(np.float16).astype(np.float32) if texts else np.zeros((0, 0))  # as stored
    return SkillText(always, texts, tuple(part.place for part in parts), vectors)


class Lookup:
    """By cosine, plus a bonus for each rare word in common: to an encoder, the codes E-204 and E-240 are the same."""

    def __init__(self, text: SkillText, keys: KeySpace) -> None:
        self.text, self._keys = text, keys
        self._rows: defaultdict[str, list[int]] = defaultdict(list)
        for row, passage in enumerate(text.passages):
            for word in _words(passage):
                self._rows[word].append(row)

    def find(self, questions: Sequence[Question]) -> list[list[int]]:
        """For each, the numbers of its passages, best first. A follow-up finds what the conversation is about."""
        if not (self.text.passages and questions):
            return [[] for _ in questions]
        wordings = [(own.text, " ".join(reversed(own.user_turns))) for own in questions]
        distinct = list(dict.fromkeys(text for pair in wordings for text in pair))
        vectors, found = dict(zip(distinct, self._keys.embed(distinct), strict=True)), []
        for pair in wordings:
            last, whole = (self.text.vectors @ vectors[own] + self._bonus(own) for own in pair)
            scores = np.maximum(last, whole - _EARLIER_TURNS_PENALTY)  # [N]
            least = max(_FLOOR, scores.max() - _BEHIND_THE_BEST)
            found.append([int(row) for row in np.argsort(-scores, kind="stable")[:_MOST] if scores[row] >= least])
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
