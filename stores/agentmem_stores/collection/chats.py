"""Ranking the chat passages of a document store, with the bonuses that `cues.py` defines."""

import json
import re
from collections.abc import Mapping, Sequence

from agentmem_stores.collection.cues import USER_BONUS, Cues, with_neighbour
from agentmem_stores.collection.database import Database
from agentmem_stores.collection.records import Passage, View
from agentmem_stores.sources.chats import SPEAKER
from agentmem_stores.sources.conversations import USER
from agentmem_stores.sources.dates import first_period
from agentmem_stores.sources.tables import field_name

_TURN_PREFIX = re.compile(r"(?:\[(?P<date>[^\]\n]{1,80})\]\s)?(?P<speaker>[^:\n]{1,120}):\s")
_EXCHANGE = "#turn="
_NEIGHBOURS = """
SELECT here.key, chunks.key FROM json_each(?) AS found CROSS JOIN chunks AS here ON here.key = found.value
CROSS JOIN records AS home ON home.key = here.record CROSS JOIN chunks ON chunks.key IN (here.key - 1, here.key + 1)
CROSS JOIN records ON records.key = chunks.record
WHERE (records.key = home.key OR (here.place = '' AND (records.origin, records.scope) = (home.origin, home.scope)))
"""


def is_chat(passage: Passage) -> bool:
    """Tell whether a passage is part of a conversation's record, or of a record that is a single turn."""
    has_speaker = any(field_name(name) in SPEAKER for name in passage.metadata)
    return (_EXCHANGE in passage.source or has_speaker) and bool(_TURN_PREFIX.match(passage.text))


def neighbours(database: Database, passages: Sequence[Passage], view: View) -> dict[int, list[int]]:
    """Map each passage's key to the keys of the chunks just before and after it.

    They belong to the same record or, where each turn is a record, to the adjacent records of the same file.
    """
    condition, values = view.condition()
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
