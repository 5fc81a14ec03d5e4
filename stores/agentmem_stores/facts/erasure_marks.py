"""Salted digests of what a store has erased. They keep it out when a file or a client sends it again.

Replies that quote what was erased go too. They are told by their words alone.
"""

import json
import re
import unicodedata
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from itertools import pairwise

from agentmem_stores.collection.database import Database
from agentmem_stores.collection.reading import LISTED
from agentmem_stores.collection.words import UNSPACED
from agentmem_stores.facts.incoming import IncomingChat, digests_of
from agentmem_stores.facts.records import precise_time
from agentmem_stores.hashing import content_hash
from agentmem_stores.sources.conversations import USER, Conversation, Said

Mark = tuple[str, ...]
"""Something erased. Its first part is its kind."""

_SENTENCE_END = re.compile(r"(?<=[.!?])\s+|[\n\u3002]")
_WORD = re.compile(r"\w+(?:[-.,@/:]\w+)*")
_WORD_BYTES = 4  # a shorter word is too common to show a quote
_CODE_CHARACTERS = 5  # a word with a digit that is this long shows one by itself


@dataclass(frozen=True)
class _TurnMarks:
    """The marks that a turn may have been erased under, by its words and by its place. The exact one comes first."""

    words: Sequence[Mark]
    place: Sequence[Mark]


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


class ErasureMarks:
    """The table `tombstones`. It holds digests, so that nothing erased can be read from it."""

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
        self.add(mark for at in positions for mark in (*marks[at].words[:1], *marks[at].place[:1]))

    def is_overtaken(self, chat: IncomingChat) -> bool:
        """Tell whether the chat's scope was erased after its request began."""
        erased = self.among([scope_mark(chat.conversation.scope or "")]).values()
        return any(chat.began and chat.began <= time for time in erased)

    def sifted(self, chat: IncomingChat) -> list[Said]:
        """Return the chat's turns, without those that were forgotten and the replies that quote those."""
        if not self._are_any():
            return [*chat.conversation.turns]
        old = self._old_positions(chat)
        turns = [*enumerate(chat.conversation.turns)]
        erased = [turn.text for position, turn in turns if position in old and turn.role == USER]
        kept = [turn for position, turn in turns if position not in old]
        quotable = Quotable(erased, (turn.text for turn in kept if turn.role == USER))
        return [turn for turn in kept if turn.role == USER or not quotable.is_quoted_in(turn.text)]

    def _old_positions(self, chat: IncomingChat) -> set[int]:
        """Return the positions of the forgotten turns. Only the last exchange can be one that is said anew."""
        turns, marks = chat.conversation.turns, _marks_of(chat.conversation)
        found = self.among(mark for turn in marks for mark in (*turn.words, *turn.place)).keys()
        has_words = [not found.isdisjoint(turn.words) for turn in marks]
        has_place = [not found.isdisjoint(turn.place) for turn in marks]
        users = [position for position, turn in enumerate(turns) if turn.role == USER]
        old = {position for position in range(users[0] if users else len(turns)) if has_words[position]}
        for start, end in zip(users, [*users[1:], len(turns)], strict=False):
            replies = range(start + 1, end)
            old_replies = [position for position in replies if has_place[position]]
            if not has_words[start]:
                old.update(old_replies if end < len(turns) or not chat.is_live else ())
            elif end < len(turns) or _is_sent_again(chat, turns[start], has_place[start], bool(old_replies)):
                # In another place, a turn such as "Yes." may have drawn a reply that has nothing to do with it.
                old.update([start, *(replies if has_place[start] or start == users[0] else old_replies)])
        return old

    def _are_any(self) -> bool:
        return bool(self._database.value("SELECT 1 FROM tombstones LIMIT 1"))

    def _digest(self, mark: Mark) -> str:
        return content_hash(self._salt, mark)


def _is_sent_again(chat: IncomingChat, turn: Said, has_place: bool, has_old_reply: bool) -> bool:
    """Tell whether a last user turn with forgotten words is the old turn, rather than one that is said anew."""
    return bool(chat.is_history or turn.date or has_place or (has_old_reply and not chat.is_live))


def _marks_of(conversation: Conversation) -> list[_TurnMarks]:
    scope, marks = conversation.scope or "", []
    before: tuple[str, ...] = ()
    for turn in conversation.turns:
        digests = digests_of(turn)
        places = [sequel_mark(scope, digest, other) for digest in digests for other in before]
        marks.append(_TurnMarks([turn_mark(scope, digest) for digest in digests], places))
        before = digests if turn.role == USER else before
    return marks


def telling_words(text: str) -> set[str]:
    """Return the numbers and the longer words of a text. A script without spaces gives pairs of characters."""
    text = unicodedata.normalize("NFKC", text).casefold()
    pairs = {first + second for run in UNSPACED.findall(text) for first, second in pairwise(run)}
    words = _WORD.findall(UNSPACED.sub(" ", text))
    return pairs | {word for word in words if len(word.encode()) >= _WORD_BYTES or _has_digit(word)}


class Quotable:
    """Erased texts. A word is their *own* if none of the `remaining` texts has it, so a reply got it from them.

    A reply quotes them if it has an own code, such as a passport number. It also does if it shares an own word with one
    of their sentences, and either half of the reply's words are from that sentence, or one of the reply's sentences has
    half of that sentence's words and at least two.
    """

    def __init__(self, erased: Iterable[str], remaining: Iterable[str]) -> None:
        self._sentences_with: dict[str, list[set[str]]] = {}
        for words in (telling_words(sentence) for text in erased for sentence in _SENTENCE_END.split(text)):
            for word in words:
                self._sentences_with.setdefault(word, []).append(words)
        for text in remaining if self._sentences_with else ():
            for word in self._sentences_with.keys() & telling_words(text):
                del self._sentences_with[word]

    def is_quoted_in(self, reply: str) -> bool:
        if not self._sentences_with:
            return False
        whole = telling_words(reply)
        if not (own := whole & self._sentences_with.keys()):
            return False
        if any(_has_digit(word) and len(word) >= _CODE_CHARACTERS for word in own):
            return True
        parts = [telling_words(sentence) for sentence in _SENTENCE_END.split(reply)]
        return any(
            2 * len(source & whole) >= len(whole)
            or any(word in part and 2 * len(source & part) >= max(len(source), 4) for part in parts)
            for word in own
            for source in self._sentences_with[word]
        )


def _has_digit(word: str) -> bool:
    return any(map(str.isdigit, word))
