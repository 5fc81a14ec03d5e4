"""Erasing facts and turns, with everything that came from them or repeats them."""

import json
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from agentmem_stores.collection.database import Database
from agentmem_stores.collection.reading import LISTED
from agentmem_stores.errors import InputError
from agentmem_stores.facts import incoming
from agentmem_stores.facts.erasure_marks import (
    ErasureMarks,
    Quotable,
    fact_mark,
    line_mark,
    scope_mark,
    sequel_mark,
    turn_mark,
)
from agentmem_stores.facts.ledger import FactStore
from agentmem_stores.facts.ledger_writer import FactWriter, open_writer
from agentmem_stores.facts.records import LedgerEntry, fact_hash
from agentmem_stores.facts.timeline import first_taught, settle, timelines_of, undo_rounds_from, unroute
from agentmem_stores.facts.turns import RETIRED, StoredTurn
from agentmem_stores.sources.conversations import USER

# The tables whose rows belong to one fact.
_OF_A_FACT = (
    "claims",
    "fact_vectors",
    "samples",
    "taught",
    "moves",
    "fact_turns",
    "fact_ends",
    "departures",
    "profile",
)
_REMAINING = """
SELECT text FROM turns WHERE scope = ?1 AND role = 'user' AND key NOT IN (SELECT value FROM json_each(?2))
UNION ALL SELECT spaced FROM facts WHERE scope = ?1 AND key NOT IN (SELECT value FROM json_each(?2))
"""
_PLACES = f"""
SELECT turns.scope, turns.digest, before.digest FROM turns
LEFT JOIN turns AS before ON before.key = iif(turns.role = 'user', turns.previous, turns.exchange)
WHERE turns.key {LISTED}
"""


@dataclass(frozen=True)
class Forgotten:
    """What an erasure did, as lists of ids.

    `ids` were erased. An adapter was trained on those of them in `in_weights`, so it was deleted, and its other facts
    are searchable again. `revived` are older facts that now hold again.
    """

    ids: list[str]
    in_weights: list[str]
    revived: list[str]


def forget_facts(path: Path, ids: Sequence[str] = (), scope: str | None = None) -> Forgotten:
    """Erase every version of these ids, or all of a scope. If anything is not found, nothing is erased.

    A fact takes with it the turn that it came from. A turn takes the replies to it, and the facts that came from it.
    Both take the later replies that quote them.
    """
    if not ids and not scope:
        raise InputError("give the ids to forget, or --scope NAME")
    with open_writer(path) as writer, writer.change(erase=True) as touched:
        queued = [found for entry in incoming.queued_entries(path) if (found := incoming.read_entry(path, entry))]
        if ids:
            entries, turns = _find_with_turns(writer, ids, scope)
            quotable = _quotable(writer, entries, turns, queued)
            turns += _quoting_replies(writer, quotable, entries, turns)
        else:
            entries, turns, quotable = writer.entries("scope = ?", scope), writer.turns.select("scope = ?", scope), {}
            if not (entries or turns or any(chat.conversation.scope == scope for chat in queued)):
                raise InputError(f"{path} has no fact in the scope {scope!r}")
            ErasureMarks(writer.database).add([scope_mark(scope or "")])
        taught = first_taught(writer.database, [entry.key for entry in entries])
        touched |= undo_rounds_from(writer.database, min(taught.values(), default=None))
        _erase_turns(writer.database, turns)
        revived = _erase_facts(writer, entries, touched)
        _purge_queue(writer.database, queued, quotable)
    erased = [turn.id for turn in turns] + _ids(entries)
    return Forgotten(erased, _ids([entry for entry in entries if entry.key in taught]), _ids(revived))


def _find_with_turns(
    store: FactStore, ids: Sequence[str], scope: str | None
) -> tuple[list[LedgerEntry], list[StoredTurn]]:
    found, others = dict[int, StoredTurn](), []
    for id in ids:
        versions = f"id = ?1 OR id BETWEEN ?1 || '{RETIRED}0' AND ?1 || '{RETIRED}:'"
        named = f"SELECT key FROM turns WHERE ({versions} OR conversation = ?1) AND (?2 IS NULL OR +scope = ?2)"
        if not (turns := store.turns.select(f"key IN ({named}) OR exchange IN ({named})", id, scope)):
            others.append(id)
        elif len({turn.scope for turn in turns}) > 1:
            raise InputError(f"{id!r} names turns in several scopes; give --scope NAME, or --scope '' for none")
        found |= {turn.key: turn for turn in turns}
    entries = {entry.key: entry for entry in store.entries_named(others, scope)}
    behind = f"exchange IN (SELECT turn FROM fact_turns WHERE fact {LISTED})"
    found |= {turn.key: turn for turn in store.turns.select(behind, json.dumps([*entries]))}
    taken = store.entries(f"key IN (SELECT fact FROM fact_turns WHERE turn {LISTED})", json.dumps([*found]))
    entries |= {entry.key: entry for entry in taken}
    return [*entries.values()], [*found.values()]


def _quotable(
    store: FactStore,
    entries: Sequence[LedgerEntry],
    turns: Sequence[StoredTurn],
    queued: Sequence[incoming.IncomingChat],
) -> dict[str, Quotable]:
    """Return, for each scope that could see some of it, what is erased and so must not stay in a reply."""
    turn_keys, erased = {turn.key for turn in turns}, defaultdict[str, list[str]](list)
    for turn in turns:  # the replies that merely go with a turn are full of stock phrases
        erased[turn.scope] += [turn.text] if turn.role == USER or turn.exchange not in turn_keys else []
    shared = [entry.fact.text for entry in entries if not entry.fact.scope and not entry.turns]
    for entry in entries:
        erased[entry.fact.scope or ""].append(entry.fact.text)
    if shared:
        scopes = store.database.column("SELECT DISTINCT scope FROM turns")
        for scope in {*scopes, *(chat.conversation.scope or "" for chat in queued)} - {""}:
            erased[scope] += shared
    keys = json.dumps([*turn_keys, *(entry.key for entry in entries)])
    return {scope: Quotable(texts, store.database.column(_REMAINING, scope, keys)) for scope, texts in erased.items()}


def _quoting_replies(
    store: FactStore, quotable: Mapping[str, Quotable], entries: Sequence[LedgerEntry], turns: Sequence[StoredTurn]
) -> list[StoredTurn]:
    erased = {turn.key for turn in turns}
    first = min([*erased, *(entry.key for entry in entries)])
    return [
        reply
        for scope, texts in quotable.items()
        for reply in store.turns.select("scope = ? AND role != 'user' AND key > ?", scope, first)
        if reply.key not in erased and texts.is_quoted_in(reply.text)
    ]


def _erase_turns(database: Database, turns: Sequence[StoredTurn]) -> None:
    keys, erased = json.dumps([turn.key for turn in turns]), ErasureMarks(database)
    places = database.run(_PLACES, keys)
    erased.add(turn_mark(scope, digest) for scope, digest, _ in places)
    erased.add(sequel_mark(*place) for place in places if place[2])
    _delete_indexed(database, "passages", "passage_words", "turn", keys)
    database.run(f"DELETE FROM turns WHERE key {LISTED}", keys)


def _erase_facts(writer: FactWriter, entries: Sequence[LedgerEntry], touched: set[int]) -> list[LedgerEntry]:
    """Return the older facts that hold again."""
    database, keys = writer.database, json.dumps([entry.key for entry in entries])
    ErasureMarks(database).add(fact_mark(fact_hash(entry.fact)) for entry in entries)
    ErasureMarks(database).add(line_mark(entry.fact.scope or "", entry.fact.text) for entry in entries)
    topics = timelines_of(database, (entry.key for entry in entries))
    ended = database.column(f"SELECT key FROM facts WHERE successor {LISTED}", keys)
    writer.unlist(entry.key for entry in entries)
    for table in _OF_A_FACT:
        database.run(f"DELETE FROM {table} WHERE fact {LISTED}", keys)
    database.run(f"DELETE FROM routed WHERE hash IN (SELECT hash FROM facts WHERE key {LISTED})", keys)
    _delete_indexed(database, "facts", "fact_words", "key", keys)
    touched |= settle(database, topics)
    now = writer.now()
    revived = [entry for entry in writer.entries_of(ended).values() if not entry.successor and entry.holds_at(now)]
    unroute(database, [entry.key for entry in revived])
    return revived


def _purge_queue(database: Database, queued: Sequence[incoming.IncomingChat], quotable: Mapping[str, Quotable]) -> None:
    """Take what was just erased, and the replies that quote it, out of the chats that wait."""
    erased = ErasureMarks(database)
    incoming.remove_abandoned_entries(database.folder)
    for chat in queued:
        conversation = chat.conversation
        kept = [] if erased.is_overtaken(chat) else [*conversation.turns]
        if kept and (texts := quotable.get(conversation.scope or "")):
            # It was all said before the erasure, so none of it is said anew.
            kept = erased.sifted(replace(chat, is_history=True))
            kept = [turn for turn in kept if turn.role == USER or not texts.is_quoted_in(turn.text)]
        if len(kept) == len(conversation.turns):
            continue
        staying = set(map(id, kept))
        erased.add_turns(conversation, [n for n, turn in enumerate(conversation.turns) if id(turn) not in staying])
        if kept:
            incoming.enqueue(database.folder, chat.with_turns(kept))
        elif chat.entry:
            incoming.remove_entry(database.folder, chat.entry)


def _delete_indexed(database: Database, table: str, index: str, column: str, keys: str) -> None:
    rows = f"FROM {table} WHERE {column} {LISTED}"
    database.run(f"INSERT INTO {index} ({index}, rowid, spaced) SELECT 'delete', key, spaced {rows}", keys)
    database.run(f"DELETE {rows}", keys)


def _ids(entries: Sequence[LedgerEntry]) -> list[str]:
    return list(dict.fromkeys(entry.id for entry in entries))
