"""Placing a conversation among those that a store has, so that only what is new in it is added."""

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
"""A turn's digest, and which occurrence of it in its conversation the turn is."""
Passages = Callable[[Said], Sequence[tuple[str, Array]]]
"""A turn's passages, each with its vector."""


@dataclass(frozen=True)
class Placement:
    """For each turn, the `marks` by which it is known again, and its key if the conversation `name` has it already."""

    name: str
    marks: list[TurnFingerprint]
    keys: list[int | None]


def place_conversation(database: Database, conversation: Conversation, *, is_live: bool = False) -> Placement:
    """With `is_live`, a conversation that has just begun is new, unless it repeats the scope's very last turn."""
    scope, turns, seen = conversation.scope or "", conversation.turns, Counter[str]()
    marks = []
    for turn in turns:
        seen[digest := content_hash(turn.role, turn.speaker, turn.text, turn.date)] += 1
        marks.append((digest, seen[digest]))
    name = conversation.id or _name_for(database, conversation, marks, is_live)
    sql = f"SELECT digest, occurrence, key FROM turns WHERE digest {LISTED} AND scope = ? AND conversation = ?"
    stored = {(digest, n): key for digest, n, key in database.run(sql, json.dumps([*seen]), scope, name)}
    return Placement(name, marks, [stored.get(mark) for mark in marks])


def _name_for(database: Database, conversation: Conversation, marks: Sequence[TurnFingerprint], is_live: bool) -> str:
    """That of the stored conversation which this one best repeats or continues, or else a new one."""
    scope, stem = conversation.scope or "", f"{(conversation.date or 'c')[:10]}-"
    spoken = [mark for mark, turn in zip(marks, conversation.turns, strict=True) if turn.role == USER] or marks[:1]
    named = """SELECT conversation FROM turns WHERE digest = ? AND scope = ? AND conversation GLOB ?
               GROUP BY conversation ORDER BY max(key) DESC LIMIT ?"""
    said = "SELECT digest, occurrence, key, key = exchange FROM turns WHERE conversation = ? AND scope = ? ORDER BY key"
    latest = "SELECT key FROM turns WHERE scope = ? AND role = 'user' ORDER BY date DESC, key DESC LIMIT 1"
    known: dict[str, int] = {}
    for name in database.column(named, spoken[0][0], scope, f"{stem}*", _CANDIDATES):
        rows = database.run(said, name, scope)
        opening = {(digest, n): key for digest, n, key, is_opening in rows if is_opening}
        is_said_anew = is_live and len(spoken) == 1 and opening.get(spoken[0]) != database.value(latest, scope)
        if _is_same(spoken, [*opening]) and not is_said_anew:
            known[name] = len({row[:2] for row in rows}.intersection(marks))
    if known:
        return max(known, key=known.__getitem__)
    taken = "SELECT 1 FROM turns WHERE conversation = ? AND scope = ? LIMIT 1"
    names = (stem + content_hash(scope, spoken, number)[:10] for number in count())
    return next(name for name in names if not database.value(taken, name, scope))


def _is_same(given: Sequence[TurnFingerprint], stored: Sequence[TurnFingerprint]) -> bool:
    """Only users' turns are compared, since clients write a reply anew, and may drop a history's oldest turns."""
    shared = set(stored).intersection(given)
    return len(shared) > 1 or (bool(shared) and (given[0] == stored[-1] or [*given] == stored[:1]))


def next_key(database: Database) -> int:
    """Facts and turns are numbered together, so that two of the same second still have an order."""
    return 1 + int(database.value("SELECT max(seq) FROM sqlite_sequence WHERE name IN ('facts', 'turns')") or 0)


def store_turns(
    database: Database, conversation: Conversation, placement: Placement, source: str, now: str, passages: Passages
) -> list[int]:
    """Add those that `placement` has no key for, inside the caller's transaction. Returns every turn's key."""
    execute, scope, name = database.connection.execute, conversation.scope or "", placement.name
    here = "FROM turns WHERE conversation = ? AND scope = ?"
    latest, number = execute(f"SELECT max(exchange), count(*) {here}", (name, scope)).fetchone()
    exchange, keys = latest, []
    last_passage = database.value("SELECT coalesce(max(key), 0) FROM passages")
    free_key = next_key(database)
    for turn, mark, key in zip(conversation.turns, placement.marks, placement.keys, strict=True):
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
        said = (turn.role, turn.speaker, turn.date or conversation.date or now, *mark, turn.role != USER, source)
        row = (key, id, scope, name, exchange, previous, *said, json.dumps(conversation.metadata | turn.metadata))
        execute("INSERT INTO turns VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?)", (*row, turn.text))
        for text, vector in passages(turn):
            parts = (key, exchange, scope, turn.role, text, spaced(text) or text, vector.astype("<f2").tobytes())
            execute("INSERT INTO passages VALUES (NULL, ?, ?, ?, ?, ?, ?, ?)", parts)
        keys.append(key)
    execute("INSERT INTO passage_words (rowid, spaced) SELECT key, spaced FROM passages WHERE key > ?", (last_passage,))
    return keys
