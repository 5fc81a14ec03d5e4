"""Matching a conversation to those that a store has, so that only its new turns are added.

Clients send the same turns many times: the whole history with each request, or a window on its end, perhaps with a turn
edited or left out. An *exchange* is a user's turn with the replies to it. Stored exchanges form a tree, in which each
points to the one before it, and the given exchanges are walked down that tree:

    stored   A - B - C        given   B C D      B and C match, and D is added after C
                              given   A B E      E is added after B, as a branch beside C

An exchange that follows a match, and has the words of one of its children, is that child. The rules below are for the
other cases: the first exchange given, one that comes after a gap, and one that comes alone. There, equal words prove
nothing, since people say "Yes." many times, so the times or the turns around them must agree too.
"""

import json
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from datetime import datetime, timedelta
from itertools import count

from agentmem_stores.collection.database import Database
from agentmem_stores.collection.reading import LISTED
from agentmem_stores.facts.incoming import IncomingChat, digests_of, midnight_of
from agentmem_stores.hashing import content_hash
from agentmem_stores.sources.conversations import ASSISTANT, USER

_RETRY_WINDOW = timedelta(minutes=1)  # the same words within this time are a client's retry
_CANDIDATES = 20  # of the conversations or exchanges that share some words, the latest so many are tried
_LOOK_AHEAD = 16  # the exchanges that are compared to choose among several beginnings
_STOCK_REPLY_CHARACTERS = 40  # a reply as short as "Noted." recurs, so it does not show that an exchange is an old one
_TURNS_WITH_DIGESTS = f"""
SELECT digest, role, exchange, key, id, date, previous,
    (SELECT role FROM turns AS before WHERE before.key = turns.previous),
    EXISTS (SELECT 1 FROM turns AS reply WHERE reply.exchange = turns.key AND reply.key != turns.key)
FROM turns INDEXED BY turns_by_digest WHERE digest {LISTED} AND scope = ? AND conversation = ? ORDER BY key
"""
_LAST_IN_CONVERSATION = """SELECT key FROM turns INDEXED BY turns_by_conversation
                           WHERE conversation = ? AND scope = ? AND role = 'user' ORDER BY key DESC LIMIT 1"""
_LAST_IN_SCOPE = "SELECT key FROM turns WHERE scope = ? AND role = 'user' ORDER BY date DESC, key DESC LIMIT 1"
_CONVERSATIONS_WITH_DIGEST = """SELECT conversation FROM turns WHERE digest = ? AND scope = ? AND conversation GLOB ?
                                GROUP BY conversation ORDER BY max(key) DESC LIMIT ?"""


@dataclass(frozen=True)
class ChatMatch:
    """The stored conversation `name` that some turns belong to, and each turn's key, or None for a new turn."""

    name: str
    keys: list[int | None]


@dataclass(frozen=True)
class _StoredExchange:
    """It is known by its user's turn. `previous` is the key of the exchange before it, which `previous_role` opened."""

    key: int
    id: str
    date: str
    previous: int | None
    previous_role: str | None
    is_answered: bool

    @property
    def is_first(self) -> bool:
        """Whether no user's turn comes before it. The assistant's greeting may."""
        return self.previous is None or self.previous_role == ASSISTANT

    @property
    def is_orphan(self) -> bool:
        """Whether the exchange before it was erased."""
        return self.previous is not None and self.previous_role is None


def match_conversation(database: Database, chat: IncomingChat, now: str) -> ChatMatch:
    """Find the stored conversation that this one repeats or continues, and the turns that it has already."""
    conversation = chat.conversation
    digests = [digests_of(turn) for turn in conversation.turns]
    if conversation.id:
        return _Walk(database, chat, digests, conversation.id, now).match()

    # A conversation with no id is named by its day and by what the user says in it.
    scope, stem = conversation.scope or "", f"{(conversation.date or 'c')[:10]}-"
    users = [position for position, turn in enumerate(conversation.turns) if turn.role == USER] or [0]
    words = _numbered(digests[position][0] for position in users)
    if chat.repeat:  # its file holds the same conversation several times, and each has a name of its own
        name = stem + content_hash(scope, words, "again", chat.repeat)[:10]
        return _Walk(database, replace(chat, repeat=0), digests, name, now).match()
    new_names = (stem + content_hash(scope, words, number)[:10] for number in count())
    name = next(new_names)

    # Many conversations open alike, so the user's second and second last turns, and the first reply, are looked up too.
    telling = {*users[:2], *users[-2:-1], min(users[0] + 1, len(digests) - 1)}
    names = {name}
    for digest in (digest for position in telling for digest in digests[position]):
        names.update(database.column(_CONVERSATIONS_WITH_DIGEST, digest, scope, f"{stem}*", _CANDIDATES))
    walks = (_Walk(database, chat, digests, candidate, now) for candidate in sorted(names))
    if fitting := [walk for walk in walks if walk.is_same_conversation()]:
        return max(fitting, key=_Walk.overlap).match()

    while database.value("SELECT 1 FROM turns WHERE conversation = ? AND scope = ? LIMIT 1", name, scope):
        name = next(new_names)
    return ChatMatch(name, [None] * len(digests))


def _numbered(digests: Iterable[str]) -> list[tuple[str, int]]:
    """Pair each digest with how often it has occurred so far."""
    seen, numbered = Counter[str](), []
    for digest in digests:
        seen[digest] += 1
        numbered.append((digest, seen[digest]))
    return numbered


class _Walk:
    """The match of the given exchanges to those of one stored conversation.

    A given exchange has a `number`, and a given turn a `position`. Both count from 0.
    """

    def __init__(
        self, database: Database, chat: IncomingChat, digests: Sequence[Sequence[str]], name: str, now: str
    ) -> None:
        self._database, self._chat, self._digests, self._name, self._now = database, chat, digests, name, now
        self._turns, self._scope = chat.conversation.turns, chat.conversation.scope or ""
        self._openings = [position for position, turn in enumerate(self._turns) if turn.role == USER]
        self._last: int | None = database.value(_LAST_IN_CONVERSATION, name, self._scope)

        # Only the stored turns that have the words of a given turn are read.
        self._by_digest = defaultdict[str, list[_StoredExchange]](list)
        self._by_parent: dict[tuple[int | None, str], _StoredExchange] = {}
        self._replies = defaultdict[tuple[int | None, str], list[int]](list)  # by exchange, and under None for any
        wanted = json.dumps([*{digest for both in digests for digest in both}])
        for digest, role, exchange, key, *details in database.run(_TURNS_WITH_DIGESTS, wanted, self._scope, name):
            if role == USER:
                self._by_digest[digest].append(stored := _StoredExchange(key, *details))
                self._by_parent[stored.previous, digest] = stored
            else:
                self._replies[exchange, digest].append(key)
                self._replies[None, digest].append(key)
        self._matches = self._walk()

    def _walk(self) -> list[_StoredExchange | None]:
        """Return the stored exchange that each given one is, or None for a new one. None is matched twice."""
        matches: list[_StoredExchange | None] = []
        taken = set[int]()
        for number in range(len(self._openings)):
            if number == 0:
                stored = self._beginning()
            else:
                before = matches[-1]
                stored = (before and self._child_of(before, number)) or self._after_a_gap(number, before, taken)
            if stored and stored.key not in taken:
                taken.add(stored.key)
                matches.append(stored)
            else:
                matches.append(None)
        return matches

    def match(self) -> ChatMatch:
        keys: list[int | None] = [None] * len(self._turns)
        # Replies that lead up to a new exchange must be those that the conversation ends with. Others may be anywhere.
        leads_to_new = self._matches and not self._matches[0]
        exchanges = [(self._last if leads_to_new else None, self._leading_replies())]
        for number, stored in enumerate(self._matches):
            if stored:
                keys[self._openings[number]] = stored.key
                exchanges.append((stored.key, self._replies_in(number)))
        for exchange, positions in exchanges:
            taken: set[int | None] = set()
            for position in positions:
                free = (key for key in self._stored_replies(exchange, position) if key not in taken)
                keys[position] = next(free, None)
                taken.add(keys[position])
        return ChatMatch(self._name, keys)

    # Which stored conversation is one that has no id?

    def is_same_conversation(self) -> bool:
        if not self._matches:  # nothing but replies was given
            return any(self.match().keys)
        first, *later = self._matches
        if not first or any(later):  # two exchanges in common are enough
            return sum(map(bool, self._matches)) > 1
        if later:  # one alone may be a shared greeting, unless the stored conversation ends with it
            return first.key == self._last
        if self._chat.is_history:
            return first.is_first or self._chat.is_remnant
        return first.is_first or first.key == self._last

    def overlap(self) -> tuple[int, int]:
        """How many turns match, and how recent the conversation is. A turn that is said just now does not count."""
        end = self._openings[-1] if self._chat.is_live and self._openings else None
        return sum(map(bool, self.match().keys[:end])), self._last or 0

    # Which stored exchange is the first one given?

    def _beginning(self) -> _StoredExchange | None:
        """Find the start of a whole history, or of a window on its end."""
        candidates = self._with_words_of(0)[self._chat.repeat :]  # the file's earlier records have taken the others
        fits = self._is_given_again if len(self._openings) == 1 else self._may_begin
        return next(filter(fits, sorted(candidates, key=self._strength, reverse=True)), None)

    def _strength(self, stored: _StoredExchange) -> tuple[int, int, bool, bool, int]:
        """Rank a beginning by the replies that agree from there on, and then by the user's turns that do.

        Ties go to the end of the conversation if the given one may go on from it, then to its start, then the latest.
        """
        run = [stored]
        while len(run) < _LOOK_AHEAD and (child := self._child_of(run[-1], len(run))):
            run.append(child)
        agreeing = sum(self._shares_a_reply(other, number) for number, other in enumerate(run))
        may_go_on = len(run) == 1 and (len(self._openings) > 1 or not self._chat.is_history)
        return agreeing, len(run), may_go_on and stored.key == self._last, stored.is_first, stored.key

    def _may_begin(self, stored: _StoredExchange) -> bool:
        """Tell whether the first of several given exchanges is this stored one."""
        if self._child_of(stored, 1) or self._has_same_time(stored, 0):
            return True
        if self._is_asked_otherwise(stored):
            return False
        if stored.key == self._last or self._shares_a_reply(stored, 0):
            return True
        return stored.is_first and not self._is_answered_otherwise(stored)

    def _is_given_again(self, stored: _StoredExchange) -> bool:
        """Tell whether an exchange that comes alone is this stored one, or the same words said again later.

        The first rule that applies decides.
        """
        chat, conversation, turn = self._chat, self._chat.conversation, self._turns[self._openings[0]]
        has_reply, is_latest = bool(self._replies_in(0)), self._is_latest(stored)
        if turn.id and not chat.is_history:
            return stored.id == f"{self._name}#{turn.id}"
        if turn.date:  # the date is part of the digest, so it agrees
            return True
        if is_latest and has_reply and not stored.is_answered and not chat.is_live:  # its reply has come
            return True
        if self._is_asked_otherwise(stored):
            return False
        is_all_there_is = is_latest and stored.is_first
        if self._is_answered_otherwise(stored) and not is_all_there_is:  # there, the reply may have been written anew
            return False
        if conversation.date and not (chat.is_history and conversation.id):
            return stored.date in (conversation.date, midnight_of(conversation.date))
        if chat.is_history:
            return True
        is_whole_conversation = conversation.id and is_all_there_is and has_reply
        if not chat.is_live and (is_whole_conversation or self._shares_a_long_reply(stored, 0)):
            return True
        return is_latest and datetime.fromisoformat(self._now) - datetime.fromisoformat(stored.date) <= _RETRY_WINDOW

    # Which stored exchange is one that is no child of the one before, since the client or an erasure left some out?

    def _after_a_gap(self, number: int, before: _StoredExchange | None, taken: set[int]) -> _StoredExchange | None:
        candidates = self._with_words_of(number)
        for stored in [*candidates[:1], *candidates[-_CANDIDATES:]]:
            if stored.key in taken:
                continue
            if self._has_same_time(stored, number) or self._shares_a_long_reply(stored, number):
                return stored
            # Weaker signs will do only further on from a match, or where the store's own copy begins.
            is_in_order = stored.key > before.key if before else (stored.is_orphan and not taken)
            if (stored.is_first or is_in_order) and (stored.is_orphan or self._resumes(stored, number, before)):
                return stored
        return None

    def _resumes(self, stored: _StoredExchange, number: int, before: _StoredExchange | None) -> bool:
        """Tell whether a reply agrees, and either the next exchange does too or the stored conversation ends here."""
        chat = self._chat
        if chat.is_history and not (chat.conversation.id or chat.is_remnant):
            return False  # a file's records are more often chats that resemble each other than copies of one with gaps
        goes_on = self._child_of(stored, number + 1) or (before and stored.key == self._last)
        return bool(goes_on) and self._shares_a_reply(stored, number)

    # The signs that the rules above weigh.

    def _has_same_time(self, stored: _StoredExchange, number: int) -> bool:
        """A day with no hour shows nothing, since the same words may be said twice in a day."""
        date = self._turns[self._openings[number]].date
        return bool(date and date == stored.date != midnight_of(date))

    def _shares_a_reply(self, stored: _StoredExchange, number: int) -> bool:
        return any(self._stored_replies(stored.key, position) for position in self._replies_in(number))

    def _shares_a_long_reply(self, stored: _StoredExchange, number: int) -> bool:
        return any(
            len(self._turns[position].text) > _STOCK_REPLY_CHARACTERS and self._stored_replies(stored.key, position)
            for position in self._replies_in(number)
        )

    def _is_answered_otherwise(self, stored: _StoredExchange) -> bool:
        """Tell whether the first given exchange and the stored one both have replies, but none in common."""
        return bool(stored.is_answered and self._replies_in(0)) and not self._shares_a_reply(stored, 0)

    def _is_asked_otherwise(self, stored: _StoredExchange) -> bool:
        """Tell whether the user's first turn answers another question than the stored one did."""
        if not (leading := self._leading_replies()) or not stored.previous_role:
            return False
        return not self._stored_replies(stored.previous, leading[-1])

    def _is_latest(self, stored: _StoredExchange) -> bool:
        """Tell whether the user has said nothing since: in this conversation, or in any if it has no id."""
        if stored.key != self._last:
            return False
        return bool(self._chat.conversation.id or stored.key == self._database.value(_LAST_IN_SCOPE, self._scope))

    # Looking things up.

    def _with_words_of(self, number: int) -> list[_StoredExchange]:
        """Return the stored exchanges with this one's words and time, or else those with its words and its day."""
        found = (self._by_digest.get(digest) for digest in self._digests[self._openings[number]])
        return next(filter(None, found), [])

    def _child_of(self, parent: _StoredExchange, number: int) -> _StoredExchange | None:
        """Return the stored exchange that follows `parent` and has this given one's words."""
        digests = self._digests[self._openings[number]] if number < len(self._openings) else ()
        return next(filter(None, (self._by_parent.get((parent.key, digest)) for digest in digests)), None)

    def _stored_replies(self, exchange: int | None, position: int) -> list[int]:
        """Return the keys of the replies in a stored exchange, or in any, that have this given turn's words."""
        return [key for digest in self._digests[position] for key in self._replies.get((exchange, digest), ())]

    def _leading_replies(self) -> range:
        """Return the positions of the given replies that come before any turn of the user."""
        return range(self._openings[0] if self._openings else len(self._turns))

    def _replies_in(self, number: int) -> range:
        """Return the positions of a given exchange's replies."""
        end = self._openings[number + 1] if number + 1 < len(self._openings) else len(self._turns)
        return range(self._openings[number] + 1, end)
