"""The signals besides its words that rank a turn of a conversation: its neighbours, its speaker and its date."""

import re
from dataclasses import dataclass
from datetime import UTC, datetime
from fnmatch import fnmatchcase
from itertools import islice

from agentmem_stores.sources.conversations import ASSISTANT, USER
from agentmem_stores.sources.dates import named_periods, relative_periods

USER_BONUS = 0.15
"""A user's turn gets this bonus, because replies are long and on topic and would otherwise crowd it out."""
_NEIGHBOUR_SHARE, _SPEAKER_BONUS, _DATE_BONUS, _MOST_PERIODS = 0.25, 0.1, 0.15, 32
_ASKS_FOR_REPLY = re.compile(r"(?i)\b(?:did|had|have) you\b|\byou (?:said|told|gave|\w+ed)\b")


@dataclass(frozen=True)
class Cues:
    """What a question says about the turn that it asks for.

    `periods` are patterns that match the dates that the question names. They work with fnmatch and with SQL's GLOB.
    """

    words: str
    periods: tuple[str, ...]
    asks_for_reply: bool

    @classmethod
    def of(cls, question: str) -> "Cues":
        periods = [*named_periods(question), *relative_periods(question, datetime.now(UTC).date())]
        patterns = tuple(f"{period}*" for period in islice(dict.fromkeys(periods), _MOST_PERIODS))
        return cls(_spaced_words(question), patterns, bool(_ASKS_FOR_REPLY.search(question)))

    def bonus(self, speaker: str, date: str) -> float:
        """Reward a turn whose speaker or date the question names. A first name is enough to name a speaker."""
        first_name = _spaced_words(speaker).split()[:1] if speaker not in (USER, ASSISTANT) else []
        is_named = any(f" {name} " in self.words for name in first_name)
        return _SPEAKER_BONUS * is_named + _DATE_BONUS * any(fnmatchcase(date, period) for period in self.periods)


def with_neighbour(score: float, neighbour: float | None) -> float:
    """Mix in the score of the best adjacent turn, because an answer seldom repeats its question.

    The result is normalised, so that it can be compared with other scores.
    """
    return (score + _NEIGHBOUR_SHARE * (score / 2 if neighbour is None else neighbour)) / (1 + _NEIGHBOUR_SHARE / 2)


def _spaced_words(text: str) -> str:
    return " " + " ".join(re.findall(r"\w+", text.casefold())) + " "
