"""Adding a conversation's new turns to a store, inside the writer's transaction."""

import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from agentmem_stores.artifact import Array
from agentmem_stores.collection.database import Database
from agentmem_stores.collection.reading import LISTED
from agentmem_stores.collection.words import spaced
from agentmem_stores.facts.erasure_marks import ErasureMarks, turn_mark
from agentmem_stores.facts.incoming import IncomingChat, digests_of, queued_entries, read_entry
from agentmem_stores.facts.threads import ChatMatch, match_conversation
from agentmem_stores.facts.turns import IS_CURRENT, RETIRED
from agentmem_stores.sources.conversations import USER, Said

Passages = Callable[[Said], Sequence[tuple[str, Array]]]
"""A function that returns a turn's passages, each with its vector."""
_IS_RETIRED = f"SELECT 1 FROM turns WHERE key = ? AND NOT {IS_CURRENT}"
_EDITED = """SELECT key, iif(key = exchange, previous, exchange) FROM turns
             WHERE id = ? AND scope = ? AND role = ? AND key < ?"""


@dataclass(frozen=True)
class TurnPlan:
    """What is left of a chat once its `forgotten` turns are taken out, and where that belongs."""

    chat: IncomingChat
    match: ChatMatch
    forgotten: int

    @property
    def lacking(self) -> list[Said]:
        pairs = zip(self.chat.conversation.turns, self.match.keys, strict=True)
        return [turn for turn, key in pairs if key is None]


def plan_turns(database: Database, chat: IncomingChat, now: str) -> TurnPlan:
    erased = ErasureMarks(database)
    turns = [] if erased.is_overtaken(chat) else erased.sifted(chat)
    sifted, forgotten = chat.with_turns(turns), len(chat.conversation.turns) - len(turns)
    match = match_conversation(database, sifted, _time_of(chat, now)) if turns else ChatMatch("", [])
    # A history may hold a turn's old words. Only as the last turn, under its id, are they an edit back to them.
    if turns and turns[-1].id and database.value(_IS_RETIRED, match.keys[-1]):
        match = ChatMatch(match.name, [*match.keys[:-1], None])
    return TurnPlan(sifted, match, forgotten)


def claim_entry(database: Database, entry: str) -> IncomingChat | None:
    """Return a queued chat as it is now, and note that it is taken. Return None if it was taken or erased before.

    The note is committed with the turns, so a process that is killed before it removes the entry stores nothing twice.
    """
    if database.value("SELECT 1 FROM taken_entries WHERE name = ?", entry):
        return None
    database.run("INSERT INTO taken_entries VALUES (?)", entry)
    return read_entry(database.folder, entry)


def drop_notes_of_removed_entries(database: Database) -> None:
    database.run(f"DELETE FROM taken_entries WHERE name NOT {LISTED}", json.dumps(queued_entries(database.folder)))


def store_turns(
    database: Database, chat: IncomingChat, now: str, passages: Passages
) -> tuple[TurnPlan, list[int], list[int]]:
    """Add the turns that the store lacks. Return the plan, its turns' keys, and the keys of those they replace."""
    plan, erased, conversation = plan_turns(database, chat, now), ErasureMarks(database), chat.conversation
    if erased.is_overtaken(chat):  # the client may send it again, as history
        erased.add_turns(conversation, range(len(conversation.turns)))
    said_anew = (turn for turn in plan.lacking if turn.role == USER)
    erased.remove(turn_mark(conversation.scope or "", digests_of(turn)[0]) for turn in said_anew)
    return plan, *_insert(database, plan, _time_of(chat, now), passages)


def _time_of(chat: IncomingChat, now: str) -> str:
    return f"{chat.began[:19]}+00:00" if chat.began else now


def next_key(database: Database) -> int:
    """Return the next free key. Facts and turns share one sequence, so two of the same second still have an order."""
    return 1 + int(database.value("SELECT max(seq) FROM sqlite_sequence WHERE name IN ('facts', 'turns')") or 0)


def _insert(database: Database, plan: TurnPlan, now: str, passages: Passages) -> tuple[list[int], list[int]]:
    conversation, match = plan.chat.conversation, plan.match
    execute, scope, name = database.connection.execute, conversation.scope or "", match.name
    of_conversation = "FROM turns WHERE conversation = ? AND scope = ?"
    latest, number = execute(f"SELECT max(exchange), count(*) {of_conversation}", (name, scope)).fetchone()
    exchange, keys, replaced = latest, list[int](), list[int]()
    last_passage = database.value("SELECT coalesce(max(key), 0) FROM passages")
    free_key = first_key = next_key(database)
    for turn, key in zip(conversation.turns, match.keys, strict=True):
        if key is not None:
            exchange = database.value("SELECT exchange FROM turns WHERE key = ?", key)
            keys.append(key)
            continue
        key, free_key, number, previous = free_key, free_key + 1, number + 1, None
        id, digest = f"{name}#{turn.id or number}", digests_of(turn)[0]
        edited = turn.id and execute(_EDITED, (id, scope, turn.role, first_key)).fetchone()
        if edited and edited[0] not in match.keys:
            replaced += _retire(database, edited[0], digest)
            exchange = exchange if keys else edited[1]  # an edit that comes alone takes the old turn's place
        if turn.role == USER or exchange is None:
            previous, exchange = exchange, key
        while execute("SELECT 1 FROM turns WHERE id = ? AND scope = ?", (id, scope)).fetchone():
            id += f"@{key}"
        date, is_read = turn.date or conversation.date or now, turn.role != USER
        details = (turn.role, turn.speaker, date, digest, is_read, plan.chat.source)
        row = (key, id, scope, name, exchange, previous, *details, json.dumps(conversation.metadata | turn.metadata))
        execute("INSERT INTO turns VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?)", (*row, turn.text))
        for text, vector in passages(turn):
            parts = (key, exchange, scope, turn.role, text, spaced(text) or text, vector.astype("<f2").tobytes())
            execute("INSERT INTO passages VALUES (NULL, ?, ?, ?, ?, ?, ?, ?)", parts)
        keys.append(key)
    execute("INSERT INTO passage_words (rowid, spaced) SELECT key, spaced FROM passages WHERE key > ?", (last_passage,))
    return keys, replaced


def _retire(database: Database, key: int, new_digest: str) -> list[int]:
    """Take an edited turn and the replies to it out of the search, and return their keys. They stay as history."""
    rows = database.run(f"SELECT key, exchange FROM turns WHERE (key = ?1 OR exchange = ?1) AND {IS_CURRENT}", key)
    own = "FROM passages WHERE exchange = ? AND turn = ?"
    unindex = f"INSERT INTO passage_words (passage_words, rowid, spaced) SELECT 'delete', key, spaced {own}"
    for turn, exchange in rows:
        database.run(unindex, exchange, turn)
        database.run(f"DELETE {own}", exchange, turn)
        database.run("UPDATE turns SET id = id || ? || key, is_read = 1 WHERE key = ?", RETIRED, turn)
    # After an edit back to earlier words, a history that has them must match the new turn.
    same = "digest = ? AND (scope, conversation) = (SELECT scope, conversation FROM turns WHERE key = ?)"
    database.run(f"UPDATE turns SET digest = digest || '@' WHERE {same} AND NOT {IS_CURRENT}", new_digest, key)
    return [turn for turn, _ in rows]
