"""Matching a conversation to those that a store has, so that only its new turns are added."""

import json
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import count

from agentmem_stores.artifact import Array
from agentmem_stores.collection.database import Database
from agentmem_stores.collection.reading import LISTED
from agentmem_stores.collection.words import spaced
from agentmem_stores.hashing import content_hash
from agentmem_stores.sources.conversations import USER, Conversation, Said

_CANDIDATES = 20
TurnFingerprint = tuple[str, int]
"""A turn's digest, and a count from 1 that tells equal turns of one conversation apart."""
Passages = Callable[[Said], Sequence[tuple[str, Array]]]
"""A function that returns a turn's passages, each with its vector."""


@dataclass(frozen=True)
class Placement:
    """The stored conversation `name` that some turns belong to, with each turn's fingerprint and stored key.

    A turn that is not stored yet has the key None.
    """

    name: str
    fingerprints: list[TurnFingerprint]
    keys: list[int | None]


def place_conversation(database: Database, conversation: Conversation, *, is_live: bool = False) -> Placement:
    """Find the stored conversation that this one repeats or continues, and the turns that it has already.

    With `is_live`, a conversation that has just begun counts as new, unless it repeats the scope's last user turn.
    """
    scope, turns, seen = conversation.scope or "", conversation.turns, Counter[str]()
    fingerprints = []
    for turn in turns:
        seen[digest := content_hash(turn.role, turn.speaker, turn.text, turn.date)] += 1
        fingerprints.append((digest, seen[digest]))
    name = conversation.id or _name_for(database, conversation, fingerprints, is_live)
    sql = f"SELECT digest, occurrence, key FROM turns WHERE digest {LISTED} AND scope = ? AND conversation = ?"
    stored = {(digest, n): key for digest, n, key in database.run(sql, json.dumps([*seen]), scope, name)}
    return Placement(name, fingerprints, [stored.get(fingerprint) for fingerprint in fingerprints])


def _name_for(
    database: Database, conversation: Conversation, fingerprints: Sequence[TurnFingerprint], is_live: bool
) -> str:
    """Return the name of the stored conversation that this one best repeats or continues, or else a new name."""
    scope, stem = conversation.scope or "", f"{(conversation.date or 'c')[:10]}-"
    pairs = zip(fingerprints, conversation.turns, strict=True)
    user_turns = [fingerprint for fingerprint, turn in pairs if turn.role == USER] or fingerprints[:1]
    names_sql = """SELECT conversation FROM turns WHERE digest = ? AND scope = ? AND conversation GLOB ?
               GROUP BY conversation ORDER BY max(key) DESC LIMIT ?"""
    turns_sql = (
        "SELECT digest, occurrence, key, key = exchange FROM turns WHERE conversation = ? AND scope = ? ORDER BY key"
    )
    latest_sql = "SELECT key FROM turns WHERE scope = ? AND role = 'user' ORDER BY date DESC, key DESC LIMIT 1"
    overlaps: dict[str, int] = {}
    for name in database.column(names_sql, user_turns[0][0], scope, f"{stem}*", _CANDIDATES):
        rows = database.run(turns_sql, name, scope)
        opening = {(digest, n): key for digest, n, key, is_opening in rows if is_opening}
        is_new_chat = (
            is_live and len(user_turns) == 1 and opening.get(user_turns[0]) != database.value(latest_sql, scope)
        )
        if _is_same(user_turns, [*opening]) and not is_new_chat:
            overlaps[name] = len({row[:2] for row in rows}.intersection(fingerprints))
    if overlaps:
        return max(overlaps, key=overlaps.__getitem__)
    taken_sql = "SELECT 1 FROM turns WHERE conversation = ? AND scope = ? LIMIT 1"
    names = (stem + content_hash(scope, user_turns, number)[:10] for number in count())
    return next(name for name in names if not database.value(taken_sql, name, scope))


def _is_same(given: Sequence[TurnFingerprint], stored: Sequence[TurnFingerprint]) -> bool:
    """Tell whether two lists of user turns belong to one conversation.

    Replies are not compared, since clients regenerate them. The lists need only overlap, since clients may drop the
    oldest turns.
    """
    shared = set(stored).intersection(given)
    return len(shared) > 1 or (bool(shared) and (given[0] == stored[-1] or [*given] == stored[:1]))


def next_key(database: Database) -> int:
    """Return the next free key. Facts and turns share one sequence, so two of the same second still have an order."""
    return 1 + int(database.value("SELECT max(seq) FROM sqlite_sequence WHERE name IN ('facts', 'turns')") or 0)


def store_turns(
    database: Database, conversation: Conversation, placement: Placement, source: str, now: str, passages: Passages
) -> list[int]:
    """Add the turns that `placement` has no key for, inside the caller's transaction. Return every turn's key."""
    execute, scope, name = database.connection.execute, conversation.scope or "", placement.name
    of_conversation = "FROM turns WHERE conversation = ? AND scope = ?"
    latest, number = execute(f"SELECT max(exchange), count(*) {of_conversation}", (name, scope)).fetchone()
    exchange, keys = latest, []
    last_passage = database.value("SELECT coalesce(max(key), 0) FROM passages")
    free_key = next_key(database)
    for turn, fingerprint, key in zip(conversation.turns, placement.fingerprints, placement.keys, strict=True):
        if key is not None:
            exchange = database.value("SELECT exchange FROM turns WHERE key = ?", key)
            keys.append(key)
            continue
        key, free_key, number, previous = free_key, free_key + 1, number + 1, None
        if turn.role == USER or exchange is None:
            previous, exchange = exchange, key
        id = f"{name}#{turn.id or number}"
        while execute("SELECT 1 FROM turns WHERE id = ? AND scope = ?", (id, scope)).fetchone():
            id += f"@{key}"
        date, is_read = turn.date or conversation.date or now, turn.role != USER
        details = (turn.role, turn.speaker, date, *fingerprint, is_read, source)
        row = (key, id, scope, name, exchange, previous, *details, json.dumps(conversation.metadata | turn.metadata))
        execute("INSERT INTO turns VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?)", (*row, turn.text))
        for text, vector in passages(turn):
            parts = (key, exchange, scope, turn.role, text, spaced(text) or text, vector.astype("<f2").tobytes())
            execute("INSERT INTO passages VALUES (NULL, ?, ?, ?, ?, ?, ?, ?)", parts)
        keys.append(key)
    execute("INSERT INTO passage_words (rowid, spaced) SELECT key, spaced FROM passages WHERE key > ?", (last_passage,))
    return keys
