"""Erasing facts from the ledger, the searchable layer and everything derived from them."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from agentmem_stores.collection.reading import LISTED
from agentmem_stores.errors import InputError
from agentmem_stores.facts.ledger import FactStore
from agentmem_stores.facts.records import Entry
from agentmem_stores.facts.rounds import unroute
from agentmem_stores.facts.timeline import settle
from agentmem_stores.facts.writing import open_writer


@dataclass(frozen=True)
class Forgotten:
    """Ids: of what was erased, of those that the adapter still holds, and of older facts that now hold again."""

    ids: list[str]
    in_weights: list[str]
    revived: list[str]


def forget_facts(path: Path, ids: Sequence[str] = (), scope: str | None = None) -> Forgotten:
    """Erase every version of these ids, or all of a scope. If anything is not found, nothing is erased."""
    if not ids and not scope:
        raise InputError("give the ids to forget, or --scope NAME")
    with open_writer(path) as writer, writer.change(erase=True) as touched:
        database, entries = writer.database, find(writer, ids, scope)
        keys = json.dumps([entry.key for entry in entries])
        taught = dict(database.run(f"SELECT fact, min(version) FROM taught WHERE fact {LISTED} GROUP BY fact", keys))
        if taught:  # each round goes on from the one before
            database.run("UPDATE rounds SET tainted = 1 WHERE version >= ?", min(taught.values()))
            database.run("UPDATE rounds SET checksum = NULL WHERE tainted AND version < ?", writer.version)
        topics = database.run(f"SELECT DISTINCT topic, scope FROM claims WHERE exclusive AND fact {LISTED}", keys)
        ended = database.column(f"SELECT key FROM facts WHERE successor {LISTED}", keys)
        writer.unlist(entry.key for entry in entries)
        for table in ("claims", "fact_vectors", "samples", "taught", "moves"):
            database.run(f"DELETE FROM {table} WHERE fact {LISTED}", keys)
        database.run(f"DELETE FROM facts WHERE key {LISTED}", keys)
        database.run("INSERT INTO fact_words (fact_words) VALUES ('rebuild')")
        touched |= settle(database, topics)
        revived = [entry for entry in writer.entries_of(ended).values() if entry.successor is None]
        unroute(writer, [entry.key for entry in revived])
    return Forgotten(*(_ids(own) for own in (entries, [e for e in entries if e.key in taught], revived)))


def find(store: FactStore, ids: Sequence[str], scope: str | None) -> list[Entry]:
    """Every version of these ids, or with none every fact of the scope. An id in several scopes needs `scope`."""
    if not ids:
        if not (entries := store.entries("scope = ?", scope)):
            raise InputError(f"{store.path} has no fact in the scope {scope!r}")
        return entries
    found: dict[int, Entry] = {}
    for id in ids:
        named = "(id = ?1 OR (id, scope) IN (SELECT id, scope FROM facts WHERE listed = ?1))"
        if not (entries := store.entries(f"{named} AND (?2 IS NULL OR scope = ?2)", id, scope)):
            raise InputError(f"{store.path} has no fact {id!r}" + (f" in the scope {scope!r}" if scope else ""))
        if len({entry.fact.scope for entry in entries}) > 1:
            raise InputError(f"{id!r} names facts in several scopes; give --scope NAME, or --scope '' for none")
        found |= {entry.key: entry for entry in entries}
    return list(found.values())


def _ids(entries: Sequence[Entry]) -> list[str]:
    return list(dict.fromkeys(entry.id for entry in entries))
