"""Erasing facts from the ledger, the searchable layer and everything derived from them."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from agentmem_stores.collection.database import Database
from agentmem_stores.collection.reading import LISTED
from agentmem_stores.errors import InputError
from agentmem_stores.facts.ledger import FactStore
from agentmem_stores.facts.records import LedgerEntry
from agentmem_stores.facts.timeline import settle
from agentmem_stores.facts.turns import Turn
from agentmem_stores.facts.writing import open_generator, unroute


@dataclass(frozen=True)
class Forgotten:
    """What an erasure did, as lists of ids.

    `ids` were erased, and the adapter still holds those of them in `in_weights`. `revived` are older facts that now
    hold again. `still_said` are turns that stay, though a fact that was taken from them was erased.
    """

    ids: list[str]
    in_weights: list[str]
    revived: list[str]
    still_said: list[str] = field(default_factory=list)


def forget_facts(path: Path, ids: Sequence[str] = (), scope: str | None = None) -> Forgotten:
    """Erase every version of these ids, or all of a scope. If anything is not found, nothing is erased.

    The id of a turn or of a conversation also erases the replies to it, and the facts that were taken from it.
    """
    if not ids and not scope:
        raise InputError("give the ids to forget, or --scope NAME")
    with open_generator(path) as writer, writer.change(erase=True) as touched:
        database, (entries, turns) = writer.database, _find_with_turns(writer, ids, scope)
        _erase_turns(writer, turns)
        keys = json.dumps([entry.key for entry in entries])
        taught = dict(database.run(f"SELECT fact, min(version) FROM taught WHERE fact {LISTED} GROUP BY fact", keys))
        if taught:  # each adapter is trained from the one before, so all later ones hold these facts too
            database.run("UPDATE rounds SET tainted = 1 WHERE version >= ?", min(taught.values()))
            database.run("UPDATE rounds SET checksum = NULL WHERE tainted AND version < ?", writer.version)
        topics = database.run(f"SELECT DISTINCT topic, scope FROM claims WHERE exclusive AND fact {LISTED}", keys)
        ended = database.column(f"SELECT key FROM facts WHERE successor {LISTED}", keys)
        writer.unlist(entry.key for entry in entries)
        for table in ("claims", "fact_vectors", "samples", "taught", "moves", "fact_turns", "fact_ends", "profile"):
            database.run(f"DELETE FROM {table} WHERE fact {LISTED}", keys)
        database.run(f"DELETE FROM routed WHERE hash IN (SELECT hash FROM facts WHERE key {LISTED})", keys)
        _delete_indexed(database, "facts", "fact_words", "key", keys)
        touched |= settle(database, topics)
        revived = [entry for entry in writer.entries_of(ended).values() if entry.successor is None]
        unroute(writer, [entry.key for entry in revived])
    erased = [turn.id for turn in turns]
    still_said = sorted({id for entry in entries for id in entry.turns} - set(erased))
    return Forgotten(erased + _ids(entries), _ids([e for e in entries if e.key in taught]), _ids(revived), still_said)


def _find_with_turns(store: FactStore, ids: Sequence[str], scope: str | None) -> tuple[list[LedgerEntry], list[Turn]]:
    if not ids:
        turns = store.turns.select("scope = ?", scope)
        return store.entries("scope = ?", scope) if turns else find(store, ids, scope), turns
    found, others = dict[int, Turn](), []
    for id in ids:
        named = "SELECT key FROM turns WHERE (id = ?1 OR conversation = ?1) AND (?2 IS NULL OR +scope = ?2)"
        if not (turns := store.turns.select(f"key IN ({named}) OR exchange IN ({named})", id, scope)):
            others.append(id)
        elif len({turn.scope for turn in turns}) > 1:
            raise InputError(f"{id!r} names turns in several scopes; give --scope NAME, or --scope '' for none")
        found |= {turn.key: turn for turn in turns}
    taken = store.entries(f"key IN (SELECT fact FROM fact_turns WHERE turn {LISTED})", json.dumps([*found]))
    entries = {entry.key: entry for entry in (*taken, *(find(store, others, scope) if others else ()))}
    return [*entries.values()], [*found.values()]


def _erase_turns(store: FactStore, turns: Sequence[Turn]) -> None:
    if turns:
        keys = json.dumps([turn.key for turn in turns])
        _delete_indexed(store.database, "passages", "passage_words", "turn", keys)
        store.database.run(f"DELETE FROM turns WHERE key {LISTED}", keys)


def _delete_indexed(database: Database, table: str, index: str, column: str, keys: str) -> None:
    rows = f"FROM {table} WHERE {column} {LISTED}"
    database.run(f"INSERT INTO {index} ({index}, rowid, spaced) SELECT 'delete', key, spaced {rows}", keys)
    database.run(f"DELETE {rows}", keys)


def find(store: FactStore, ids: Sequence[str], scope: str | None) -> list[LedgerEntry]:
    """Return every version of these ids, or every fact of the scope if there are no ids.

    An id that occurs in several scopes needs `scope`.
    """
    if not ids:
        if not (entries := store.entries("scope = ?", scope)):
            raise InputError(f"{store.path} has no fact in the scope {scope!r}")
        return entries
    found: dict[int, LedgerEntry] = {}
    for id in ids:
        named = "(id = ?1 OR (id, scope) IN (SELECT id, scope FROM facts WHERE listed = ?1))"
        if not (entries := store.entries(f"{named} AND (?2 IS NULL OR scope = ?2)", id, scope)):
            raise InputError(f"{store.path} has no fact {id!r}" + (f" in the scope {scope!r}" if scope else ""))
        if len({entry.fact.scope for entry in entries}) > 1:
            raise InputError(f"{id!r} names facts in several scopes; give --scope NAME, or --scope '' for none")
        found |= {entry.key: entry for entry in entries}
    return list(found.values())


def _ids(entries: Sequence[LedgerEntry]) -> list[str]:
    return list(dict.fromkeys(entry.id for entry in entries))
