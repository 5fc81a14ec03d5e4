"""Salted digests of what a store has erased. They keep it out when a file or a client sends it again."""

import json
from collections.abc import Collection, Iterable, Sequence
from datetime import UTC, datetime

from agentmem_stores.collection.database import Database
from agentmem_stores.collection.reading import LISTED
from agentmem_stores.facts.deliveries import Delivery, digests_of
from agentmem_stores.facts.quotes import Quotable
from agentmem_stores.hashing import content_hash
from agentmem_stores.sources.conversations import USER, Conversation, Said

Mark = tuple[str, ...]
"""Something erased. Its first part is its kind."""


def fact_mark(hash: str) -> Mark:
    return "fact", hash


def line_mark(scope: str, text: str) -> Mark:
    """The mark of a fact's words, by which a block of memories that once showed them is recognised."""
    return "line", scope, " ".join(text.split())


def scope_mark(scope: str) -> Mark:
    return "scope", scope


def turn_mark(scope: str, digest: str) -> Mark:
    return "turn", scope, digest


def sequel_mark(scope: str, digest: str, user_turn_before: str) -> Mark:
    """The mark of a turn in its place, which tells an old history from the same words said anew."""
    return "sequel", scope, digest, user_turn_before


def precise_time() -> str:
    return datetime.now(UTC).isoformat(timespec="microseconds")


class Tombstones:
    def __init__(self, database: Database) -> None:
        self._database, self._salt = database, database.setting("id", str)

    def add(self, marks: Iterable[Mark]) -> None:
        now = precise_time()
        rows = ((self._digest(mark), now) for mark in marks)
        self._database.connection.executemany("INSERT OR REPLACE INTO tombstones VALUES (?, ?)", rows)

    def remove(self, marks: Iterable[Mark]) -> None:
        """Call this for what the user has said again, which is then no longer forgotten."""
        if self._are_any():
            self._database.run(f"DELETE FROM tombstones WHERE digest {LISTED}", json.dumps([*map(self._digest, marks)]))

    def among(self, marks: Iterable[Mark]) -> dict[Mark, str]:
        """Return those of these marks that were erased, each with the time of its erasure."""
        if not self._are_any():
            return {}
        by_digest = {self._digest(mark): mark for mark in marks}
        rows = self._database.run(
            f"SELECT digest, erased FROM tombstones WHERE digest {LISTED}", json.dumps([*by_digest])
        )
        return {by_digest[digest]: erased for digest, erased in rows}

    def add_turns(self, conversation: Conversation, positions: Collection[int]) -> None:
        """Leave tombstones for these turns of a conversation that was not stored yet."""
        marks = _marks_of(conversation)
        self.add(mark for position in positions for kind in marks[position] for mark in kind[:1])

    def is_overtaken(self, delivery: Delivery) -> bool:
        """Tell whether the delivery's scope was erased after its request began."""
        erased = self.among([scope_mark(delivery.conversation.scope or "")]).values()
        return any(delivery.began and delivery.began <= time for time in erased)

    def sifted(self, delivery: Delivery) -> list[Said]:
        """Return the delivery's turns, without those that were forgotten and the replies that quote those."""
        if not self._are_any():
            return [*delivery.conversation.turns]
        old = self._old_positions(delivery)
        turns = [*enumerate(delivery.conversation.turns)]
        erased = [turn.text for position, turn in turns if position in old and turn.role == USER]
        kept = [turn for position, turn in turns if position not in old]
        quotable = Quotable(erased, (turn.text for turn in kept if turn.role == USER))
        return [turn for turn in kept if turn.role == USER or not quotable.is_quoted_in(turn.text)]

    def _old_positions(self, delivery: Delivery) -> set[int]:
        turns, marks = delivery.conversation.turns, _marks_of(delivery.conversation)
        found = self.among(mark for pair in marks for kind in pair for mark in kind).keys()
        has_words, has_place = ([not found.isdisjoint(pair[kind]) for pair in marks] for kind in (0, 1))
        users = [position for position, turn in enumerate(turns) if turn.role == USER]
        old = {position for position in range(users[0] if users else len(turns)) if has_words[position]}
        for start, end in zip(users, [*users[1:], len(turns)], strict=False):
            replies = range(start + 1, end)
            old_replies = [position for position in replies if has_place[position]]
            if not has_words[start]:
                old.update(old_replies if end < len(turns) or not delivery.is_live else ())
            elif end < len(turns) or _is_sent_again(delivery, turns[start], has_place[start], bool(old_replies)):
                # In another place, a turn such as "Yes." may have drawn a reply that has nothing to do with it.
                old.update([start, *(replies if has_place[start] or start == users[0] else old_replies)])
        return old

    def _are_any(self) -> bool:
        return bool(self._database.value("SELECT 1 FROM tombstones LIMIT 1"))

    def _digest(self, mark: Mark) -> str:
        return content_hash(self._salt, mark)


def _is_sent_again(delivery: Delivery, turn: Said, has_place: bool, has_old_reply: bool) -> bool:
    """Tell whether a last user turn with forgotten words is the old turn, rather than one that is said anew."""
    return bool(delivery.is_history or turn.date or has_place or (has_old_reply and not delivery.is_live))


def _marks_of(conversation: Conversation) -> list[tuple[Sequence[Mark], Sequence[Mark]]]:
    """Return, for each turn, the marks of its words and those of its place."""
    scope, marks = conversation.scope or "", list[tuple[Sequence[Mark], Sequence[Mark]]]()
    before: tuple[str, ...] = ()
    for turn in conversation.turns:
        digests = digests_of(turn)
        places = [sequel_mark(scope, digest, other) for digest in digests for other in before]
        marks.append(([turn_mark(scope, digest) for digest in digests], places))
        before = digests if turn.role == USER else before
    return marks
