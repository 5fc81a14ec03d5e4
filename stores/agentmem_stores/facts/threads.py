"""Matching a conversation to those that a store has, so that only its new turns are added.

Stored exchanges form a tree, in which each points to the one before it. The given exchanges are walked down that tree.
Where the walk cannot go on, equal words alone prove nothing, since people say "Yes." many times: the turns around them
must agree too.
"""

import json
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from datetime import datetime, timedelta
from itertools import count

from agentmem_stores.collection.database import Database
from agentmem_stores.collection.reading import LISTED
from agentmem_stores.facts.deliveries import Delivery, digests_of, midnight_of
from agentmem_stores.hashing import content_hash
from agentmem_stores.sources.conversations import ASSISTANT, USER

_RETRY_WINDOW = timedelta(minutes=1)
_CANDIDATES, _LOOK_AHEAD = 20, 16
_STOCK_REPLY_CHARACTERS = 40  # a reply as short as "Noted." recurs, so it does not show that an exchange is an old one
_ROWS = f"""
SELECT digest, role, exchange, key, id, date, previous,
    (SELECT role FROM turns AS before WHERE before.key = turns.previous),
    EXISTS (SELECT 1 FROM turns AS reply WHERE reply.exchange = turns.key AND reply.key != turns.key)
FROM turns INDEXED BY turns_by_digest WHERE digest {LISTED} AND scope = ? AND conversation = ? ORDER BY key
"""
_LAST_IN_CONVERSATION = """SELECT key FROM turns INDEXED BY turns_by_conversation
                           WHERE conversation = ? AND scope = ? AND role = 'user' ORDER BY key DESC LIMIT 1"""
_LAST_IN_SCOPE = "SELECT key FROM turns WHERE scope = ? AND role = 'user' ORDER BY date DESC, key DESC LIMIT 1"
_NAMES = """SELECT conversation FROM turns WHERE digest = ? AND scope = ? AND conversation GLOB ?
            GROUP BY conversation ORDER BY max(key) DESC LIMIT ?"""


@dataclass(frozen=True)
class Placement:
    """The stored conversation `name` that some turns belong to, and each turn's key, or None for a new turn."""

    name: str
    keys: list[int | None]


@dataclass(frozen=True)
class _Stored:
    """A stored user turn. `previous` is the key of the exchange before it, which `previous_role` opened."""

    key: int
    id: str
    date: str
    previous: int | None
    previous_role: str | None
    is_answered: bool

    @property
    def is_first(self) -> bool:
        return self.previous is None or self.previous_role == ASSISTANT

    @property
    def is_orphan(self) -> bool:
        """Whether the exchange before it was erased."""
        return self.previous is not None and self.previous_role is None


def place_conversation(database: Database, delivery: Delivery, now: str) -> Placement:
    """Find the stored conversation that this one repeats or continues, and the turns that it has already."""
    conversation, digests = delivery.conversation, [digests_of(turn) for turn in delivery.conversation.turns]
    if conversation.id:
        return _Walk(database, delivery, digests, conversation.id, now).placement()
    scope, stem = conversation.scope or "", f"{(conversation.date or 'c')[:10]}-"
    users = [position for position, turn in enumerate(conversation.turns) if turn.role == USER] or [0]
    words = _numbered(digests[position][0] for position in users)
    if delivery.repeat:
        name = stem + content_hash(scope, words, "again", delivery.repeat)[:10]
        return _Walk(database, replace(delivery, repeat=0), digests, name, now).placement()
    new_names = (stem + content_hash(scope, words, number)[:10] for number in count())
    name = next(new_names)
    # Many conversations open alike, so the turns after the first are looked up too.
    telling = {*users[:2], *users[-2:-1], min(users[0] + 1, len(digests) - 1)}
    lookups = [(digest, scope, f"{stem}*", _CANDIDATES) for position in telling for digest in digests[position]]
    names = {name, *(found for lookup in lookups for found in database.column(_NAMES, *lookup))}
    walks = (_Walk(database, delivery, digests, candidate, now) for candidate in sorted(names))
    if fitting := [walk for walk in walks if walk.is_same_conversation()]:
        return max(fitting, key=_Walk.overlap).placement()
    while database.value("SELECT 1 FROM turns WHERE conversation = ? AND scope = ? LIMIT 1", name, scope):
        name = next(new_names)
    return Placement(name, [None] * len(digests))


def _numbered(digests: Iterable[str]) -> list[tuple[str, int]]:
    seen, numbered = Counter[str](), []
    for digest in digests:
        seen[digest] += 1
        numbered.append((digest, seen[digest]))
    return numbered


class _Walk:
    """The match of a delivery's exchanges to those of one stored conversation. Exchanges are numbered from 0."""

    def __init__(
        self, database: Database, delivery: Delivery, digests: Sequence[Sequence[str]], name: str, now: str
    ) -> None:
        self._database, self._delivery, self._digests, self._name, self._now = database, delivery, digests, name, now
        self._turns, self._scope = delivery.conversation.turns, delivery.conversation.scope or ""
        self._openings = [position for position, turn in enumerate(self._turns) if turn.role == USER]
        self._last = database.value(_LAST_IN_CONVERSATION, name, self._scope)
        self._with_digest = defaultdict[str, list[_Stored]](list)
        self._child: dict[tuple[int | None, str], _Stored] = {}
        self._replies = defaultdict[tuple[int | None, str], list[int]](list)  # by exchange, and under None for any
        wanted = json.dumps([*{digest for both in digests for digest in both}])
        for digest, role, exchange, key, *details in database.run(_ROWS, wanted, self._scope, name):
            if role == USER:
                self._with_digest[digest].append(stored := _Stored(key, *details))
                self._child[stored.previous, digest] = stored
            else:
                self._replies[exchange, digest].append(key)
                self._replies[None, digest].append(key)
        self._matches = self._walk()

    def is_same_conversation(self) -> bool:
        """Tell whether a conversation with no id is this one. A shared greeting is not enough."""
        if not self._matches:
            return any(self.placement().keys)
        if not (first := self._matches[0]) or any(self._matches[1:]):
            return sum(map(bool, self._matches)) > 1
        if len(self._matches) > 1 or not self._delivery.is_history:
            return first.key == self._last or (len(self._matches) == 1 and first.is_first)
        return first.is_first or self._delivery.is_remnant

    def overlap(self) -> tuple[int, int]:
        """How many turns match, and how recent the conversation is. A turn that is said just now does not count."""
        end = self._openings[-1] if self._delivery.is_live and self._openings else None
        return sum(map(bool, self.placement().keys[:end])), self._last or 0

    def placement(self) -> Placement:
        keys: list[int | None] = [None] * len(self._turns)
        is_beginning_known = not self._matches or self._matches[0]
        exchanges = [(None if is_beginning_known else self._last, self._lead())]
        for number, stored in enumerate(self._matches):
            if stored:
                keys[self._openings[number]] = stored.key
                exchanges.append((stored.key, self._reply_positions(number)))
        for exchange, positions in exchanges:
            taken: set[int | None] = set()
            for position in positions:
                keys[position] = next(
                    (key for key in self._stored_replies(exchange, position) if key not in taken), None
                )
                taken.add(keys[position])
        return Placement(self._name, keys)

    def _walk(self) -> list[_Stored | None]:
        matches: list[_Stored | None] = []
        taken = set[int]()
        for number in range(len(self._openings)):
            before = matches[-1] if matches else None
            stored = self._child_of(before, number) if before else None
            stored = stored or (self._after_a_gap(number, before, taken) if number else self._beginning())
            matches.append(stored if stored and stored.key not in taken else None)
            taken.update([stored.key] if stored else [])
        return matches

    def _beginning(self) -> _Stored | None:
        """Find the first given exchange: the start of a whole history, or of a window on its end."""
        candidates = self._candidates(0)[self._delivery.repeat :]
        fits = self._is_given_again if len(self._openings) == 1 else self._may_begin
        ranked = sorted(candidates, key=self._strength, reverse=True)
        return next((stored for stored in ranked if fits(stored)), None)

    def _strength(self, stored: _Stored) -> tuple[int, int, bool, bool, int]:
        """Rank a beginning by the replies that agree from there on, and then by the user turns that do."""
        run = [stored]
        while len(run) < _LOOK_AHEAD and (child := self._child_of(run[-1], len(run))):
            run.append(child)
        agreeing = sum(self._shares_a_reply(other, number) for number, other in enumerate(run))
        may_continue = len(run) == 1 and (len(self._openings) > 1 or not self._delivery.is_history)
        return agreeing, len(run), may_continue and stored.key == self._last, stored.is_first, stored.key

    def _may_begin(self, stored: _Stored) -> bool:
        if self._child_of(stored, 1) or self._has_same_time(stored, 0):
            return True
        is_an_edge = stored.key == self._last or (stored.is_first and not self._is_answered_otherwise(stored))
        return not self._is_asked_otherwise(stored) and (is_an_edge or self._shares_a_reply(stored, 0))

    def _after_a_gap(self, number: int, before: _Stored | None, taken: set[int]) -> _Stored | None:
        """Find an exchange that is no child of the one `before`, since the client or an erasure left some out."""
        candidates = self._candidates(number)
        # A file's records with no id are more often chats that resemble each other than copies of one with gaps.
        may_have_gaps = self._delivery.conversation.id or self._delivery.is_remnant or not self._delivery.is_history
        for stored in [*candidates[:1], *candidates[-_CANDIDATES:]]:
            is_sure = self._has_same_time(stored, number) or self._shares_a_long_reply(stored, number)
            # Less is enough further on from a match, or where the store's own copy begins.
            is_expected = stored.is_first or (stored.key > before.key if before else stored.is_orphan and not taken)
            goes_on = may_have_gaps and (self._child_of(stored, number + 1) or (before and stored.key == self._last))
            is_likely = is_expected and (stored.is_orphan or (goes_on and self._shares_a_reply(stored, number)))
            if stored.key not in taken and (is_sure or is_likely):
                return stored
        return None

    def _is_given_again(self, stored: _Stored) -> bool:
        """Tell whether an exchange that comes alone is this stored one, or the same words said again later."""
        delivery, conversation, turn = self._delivery, self._delivery.conversation, self._turns[self._openings[0]]
        replies = self._reply_positions(0)
        is_last = stored.key == self._last
        if is_last and not conversation.id:
            is_last = stored.key == self._database.value(_LAST_IN_SCOPE, self._scope)
        if turn.id and not delivery.is_history:
            return stored.id == f"{self._name}#{turn.id}"
        if turn.date or (is_last and replies and not stored.is_answered and not delivery.is_live):
            return True
        if self._is_asked_otherwise(stored) or (
            self._is_answered_otherwise(stored) and not (is_last and stored.is_first)
        ):
            return False
        if conversation.date and not (delivery.is_history and conversation.id):
            return stored.date in (conversation.date, midnight_of(conversation.date))
        is_whole_history = bool(conversation.id and stored.is_first and is_last and replies)
        is_telling = self._shares_a_long_reply(stored, 0)
        if delivery.is_history or (not delivery.is_live and (is_whole_history or is_telling)):
            return True
        return is_last and datetime.fromisoformat(self._now) - datetime.fromisoformat(stored.date) <= _RETRY_WINDOW

    def _candidates(self, number: int) -> list[_Stored]:
        exact, *by_day = (self._with_digest.get(digest, []) for digest in self._digests[self._openings[number]])
        return exact or next(iter(by_day), [])

    def _child_of(self, parent: _Stored, number: int) -> _Stored | None:
        digests = self._digests[self._openings[number]] if number < len(self._openings) else ()
        return next(filter(None, (self._child.get((parent.key, digest)) for digest in digests)), None)

    def _lead(self) -> range:
        """The positions of the replies that come before any user turn."""
        return range(self._openings[0] if self._openings else len(self._turns))

    def _reply_positions(self, number: int) -> range:
        end = self._openings[number + 1] if number + 1 < len(self._openings) else len(self._turns)
        return range(self._openings[number] + 1, end)

    def _stored_replies(self, exchange: int | None, position: int) -> list[int]:
        return [key for digest in self._digests[position] for key in self._replies.get((exchange, digest), ())]

    def _has_same_time(self, stored: _Stored, number: int) -> bool:
        date = self._turns[self._openings[number]].date
        return bool(date and date == stored.date != midnight_of(date))

    def _shares_a_reply(self, stored: _Stored, number: int) -> bool:
        return any(self._stored_replies(stored.key, position) for position in self._reply_positions(number))

    def _shares_a_long_reply(self, stored: _Stored, number: int) -> bool:
        return any(
            len(self._turns[position].text) > _STOCK_REPLY_CHARACTERS and self._stored_replies(stored.key, position)
            for position in self._reply_positions(number)
        )

    def _is_answered_otherwise(self, stored: _Stored) -> bool:
        return bool(stored.is_answered and self._reply_positions(0)) and not self._shares_a_reply(stored, 0)

    def _is_asked_otherwise(self, stored: _Stored) -> bool:
        """Tell whether the first user turn answers another question than the stored one did."""
        if not self._lead() or not stored.previous_role:
            return False
        return not self._stored_replies(stored.previous, self._lead()[-1])
