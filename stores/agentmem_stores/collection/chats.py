"""Recognising the chats of a store, and ranking a turn by its neighbours, its speaker and its date."""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from fnmatch import fnmatchcase
from itertools import islice
from typing import Any, ClassVar, Protocol, TypeVar

from agentmem_stores.artifact_kinds import DOCUMENT_STORE
from agentmem_stores.collection.database import Database
from agentmem_stores.collection.records import Passage
from agentmem_stores.collection.words import RowFilter
from agentmem_stores.sources.chats import SPEAKER, is_turn_of_a_chat
from agentmem_stores.sources.conversations import ASSISTANT, USER
from agentmem_stores.sources.dates import first_period, named_periods, relative_periods
from agentmem_stores.sources.tables import field_name

USER_BONUS = 0.15
"""A user's turn gets this bonus, because replies are long and on topic and would otherwise crowd it out."""
SAME_QUESTION = 0.55
"""From this relevance on, an earlier question counts as an asking of the present one."""
_MAY_ANSWER = 0.25  # the relevance from which a statement goes before such an asking
_SPEAKER_BONUS = 0.1
_DATE_BONUS = 0.15
_NEIGHBOUR_SHARE = 0.25
_MOST_PERIODS = 32
_ASKS_FOR_REPLY = re.compile(r"(?i)\b(?:did|had|have) you\b|\byou (?:said|told|gave|\w+ed)\b")
_TURN_PREFIX = re.compile(r"(?:\[(?P<date>[^\]\n]{1,80})\]\s)?(?P<speaker>[^:\n]{1,120}):\s")
_EXCHANGE = "#turn="
_POSSIBLE_CHATS = f"""
SELECT key, id, EXISTS (SELECT 1 FROM chunks WHERE record = records.key AND place GLOB '{_EXCHANGE}*') AS has_turns,
metadata FROM records
WHERE (has_turns OR EXISTS (SELECT 1 FROM fields WHERE record = records.key AND +name IN {SPEAKER})) AND
"""
_NEIGHBOURS = """
SELECT here.key, chunks.key FROM json_each(?) AS found CROSS JOIN chunks AS here ON here.key = found.value
CROSS JOIN records AS home ON home.key = here.record CROSS JOIN chunks ON chunks.key IN (here.key - 1, here.key + 1)
CROSS JOIN records ON records.key = chunks.record
WHERE (records.key = home.key OR (here.place = '' AND (records.origin, records.scope) = (home.origin, home.scope)))
"""


class _Hit(Protocol):
    __dataclass_fields__: ClassVar[dict[str, Any]]

    @property
    def score(self) -> float: ...


Scored = TypeVar("Scored", bound=_Hit)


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


def statements_first(hits: Sequence[Scored], relevances: Sequence[float], is_asking: Sequence[bool]) -> list[Scored]:
    """Put the best earlier asking, whose reply may help, behind the best statement. Other askings go last."""
    rows = [*zip(hits, relevances, is_asking, strict=True)]
    answers = [hit for hit, relevance, asks in rows if not asks and relevance >= _MAY_ANSWER]
    if not answers or not any(is_asking):
        return [*hits]
    best, *again = (hit for hit, _, asks in rows if asks)
    ranked = [*(hit for hit, _, asks in rows if not asks), replace(best, score=min(best.score, answers[0].score))]
    ranked.sort(key=lambda hit: -hit.score)
    return [*ranked, *(replace(hit, score=min(hit.score, ranked[-1].score)) for hit in again)]


def opening_words(passage: Passage) -> str:
    """Return what the first speaker of a chat's passage says, or nothing if that is the assistant."""
    prefix = _TURN_PREFIX.match(passage.text) if is_chat(passage) else None
    return passage.text[prefix.end() :].partition("\n")[0] if prefix and prefix["speaker"] != ASSISTANT else ""


def _spaced_words(text: str) -> str:
    return " " + " ".join(re.findall(r"\w+", text.casefold())) + " "


def is_chat(passage: Passage) -> bool:
    """Tell whether a passage is part of a conversation's record, or of a record that is a single turn."""
    has_speaker = any(field_name(name) in SPEAKER for name in passage.metadata)
    return (_EXCHANGE in passage.source or has_speaker) and bool(_TURN_PREFIX.match(passage.text))


def conversation_ids(database: Database, ids: Sequence[str]) -> set[str]:
    """Return those of these records that are conversations, or turns of one."""
    found = _conversations(database, "id IN (SELECT value FROM json_each(?))", json.dumps(ids))
    return {id for _, id in found}


def ownerless_chats(database: Database) -> frozenset[int]:
    """Return the keys of the conversations that have no scope. They are not shared, so no scope sees them."""
    return frozenset(key for key, _ in _conversations(database, "scope = ''"))


def holds_chats(database: Database) -> bool:
    return any(_conversations(database, "1"))


def _conversations(database: Database, condition: str, *values: object) -> Iterator[tuple[int, str]]:
    """Yield the key and id of each conversation among the records of a document store that meet a SQL condition."""
    rows = database.each(_POSSIBLE_CHATS + condition, *values) if database.kind == DOCUMENT_STORE else ()
    for key, id, has_turns, metadata in rows:
        if has_turns or is_turn_of_a_chat(json.loads(metadata)):
            yield key, id


def neighbours(database: Database, passages: Sequence[Passage], visible: RowFilter) -> dict[int, list[int]]:
    """Map each passage's key to the keys of the chunks just before and after it.

    They belong to the same record or, where each turn is a record, to the adjacent records of the same file.
    """
    condition, values = visible.condition, visible.values
    beside: dict[int, list[int]] = {}
    for key, other in database.run(f"{_NEIGHBOURS} AND {condition}", json.dumps([p.key for p in passages]), *values):
        beside.setdefault(key, []).append(other)
    return beside


def dated_words(cues: Cues) -> list[str]:
    """Return full-text terms that match the ISO spelling of the periods that a question names."""
    periods = (period.rstrip("*") for period in cues.periods if period[0].isdigit())
    return [f'"{period.replace("-", " ")}"' for period in periods]


def chat_score(passage: Passage, scores: Mapping[int, float], beside: Sequence[int], cues: Cues) -> float:
    prefix = _TURN_PREFIX.match(passage.text)
    assert prefix
    is_users = not cues.asks_for_reply and prefix["speaker"].removesuffix(")").endswith(USER)
    neighbour = max((scores[key] for key in beside if key in scores), default=None)
    score = with_neighbour(scores[passage.key] + USER_BONUS * is_users, neighbour)
    return score + cues.bonus(prefix["speaker"], first_period(prefix["date"] or "") or "")
