"""What a fact store says of itself: its figures, its faults, its memories, and where each fact is and why."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from heapq import merge
from itertools import islice
from pathlib import Path
from typing import Any

from agentmem_stores.collection.checking import check_collection, describe_collection
from agentmem_stores.collection.database import damaged
from agentmem_stores.collection.reading import LISTED
from agentmem_stores.collection.records import View
from agentmem_stores.errors import ArtifactError, InputError
from agentmem_stores.facts.incoming import queued_entries, read_entry
from agentmem_stores.facts.ledger import IN_FORCE, FactStore, facts_in
from agentmem_stores.facts.records import LedgerEntry
from agentmem_stores.facts.rounds import adapter_path, read_adapter
from agentmem_stores.facts.timeline import unsure_pairs
from agentmem_stores.facts.turns import IS_CURRENT, RETIRED, StoredTurn
from agentmem_stores.identity import ModelIdentity

_COUNTS = {
    "known": "place = 'known' AND successor IS NULL",
    "trained": "place = 'trained' AND successor IS NULL",
    "superseded": "successor IS NOT NULL",
    "unrouted": "label IS NULL",
    "audited": "decided_by = 'audit'",
    "audit_mistakes": "mistaken",
}
_FAULTS = {
    "a stored fact is not searchable": "SELECT 1 FROM facts WHERE place = 'stored' AND until IS NULL AND "
    "NOT EXISTS (SELECT 1 FROM records WHERE records.id = listed)",
    "a searchable fact is not in the ledger": "SELECT 1 FROM records WHERE "
    "NOT EXISTS (SELECT 1 FROM facts WHERE listed = records.id)",
    "a fact has no vector": "SELECT 1 FROM facts WHERE key NOT IN (SELECT fact FROM fact_vectors)",
    "a turn has no passage": "SELECT 1 FROM turns WHERE key NOT IN (SELECT turn FROM passages) "
    f"AND id NOT GLOB '*{RETIRED}' || key",
    "a fact's turn is missing": "SELECT 1 FROM fact_turns WHERE turn NOT IN (SELECT key FROM turns)",
}
_SCOPES = "SELECT count(*) FROM (SELECT scope FROM facts UNION SELECT scope FROM turns) WHERE scope > ''"
_RELATIVES = f"""
key {LISTED} OR key IN (SELECT other.fact FROM claims AS claim JOIN claims AS other USING (topic, scope)
                        WHERE claim.fact {LISTED})
"""


def describe_facts(path: Path) -> dict[str, Any]:
    with FactStore(path) as store, store.reading():
        layer, database, version = describe_collection(store), store.database, store.version
        return {
            **{name: layer[name] for name in ("path", "kind", "format", "encoder")},
            **{role: (model := store.model(role)) and vars(model[0]) for role in ("model", "small")},
            "stored": store.count(),
            "ledger": store.size,
            "turns": store.turns.count(),
            "queued": len(queued_entries(path)),
            **{name: database.value(f"SELECT count(*) FROM facts WHERE {sql}") for name, sql in _COUNTS.items()},
            "scopes": database.value(_SCOPES),
            "labels": store.label_count,
            "version": version,
            "adapter": str(adapter_path(path, version)) if version else None,
            "bytes": layer["bytes"],
            "unsure": unsure(store),
        }


def unsure(store: FactStore, keys: set[int] | None = None) -> list[list[str]]:
    """Return the ids of each pair of facts that both stay, though one may be meant to replace the other.

    Given `keys`, return only the pairs that include one of those facts.
    """
    pairs = [pair for pair in unsure_pairs(store.database, keys) if keys is None or not keys.isdisjoint(pair)]
    entries = store.entries_of({key for pair in pairs for key in pair})
    return [[entries[key].id for key in pair] for pair in pairs]


def check_facts(path: Path, models: Mapping[str, ModelIdentity]) -> tuple[int, list[str], list[str]]:
    """Run `check_collection`, and check the ledger, the models and the adapters too."""
    with FactStore(path) as store, store.reading():
        files, problems, warnings = check_collection(store)
        for role, identity in {"encoder": store.space.encoder, "model": (store.model() or [None])[0]}.items():
            if identity and role in models:
                identity.require(models[role], path, role)
        for fault, sql in _FAULTS.items():
            if store.database.value(f"{sql} LIMIT 1"):
                raise damaged(path, fault)
        for round in (round for round in store.rounds() if round.checksum):
            try:
                files += len(read_adapter(path, round))
            except ArtifactError as error:
                (problems if round.version == store.version else warnings).append(str(error))
    return files, problems, warnings


def stories(path: Path, ids: Sequence[str] = (), scope: str | None = None) -> list[dict[str, Any]]:
    """Report where these facts are and why, or every fact if there are no ids. A `scope` hides other scopes."""
    condition, values = facts_in(_scope_or_all(scope))
    with FactStore(path) as store, store.reading():
        entries = store.entries_named(ids, scope) if ids else store.entries(condition, *values)
        return _stories(store, entries)


def turn_records(path: Path, scope: str | None) -> list[dict[str, Any]]:
    """List every turn as `inspect --ids` prints it. A `scope` hides other scopes."""
    condition, values = _scope_or_all(scope).owner_condition("turns")
    with FactStore(path) as store:
        turns = store.turns.select(condition, *values)
    shown = ("id", "source", "conversation", "speaker", "date", "text")
    return [{name: getattr(t, name) for name in shown} | {"scope": t.scope or None, "place": "turn"} for t in turns]


def history(path: Path, about: str, scope: str | None = None) -> list[dict[str, Any]]:
    """Report all versions of a fact, and the facts that look like one, oldest first.

    `about` is the fact's id, or else words to find it by.
    """
    with FactStore(path) as store, store.reading():
        condition, values = facts_in(View(scope or None))
        visible = set(store.database.column(f"SELECT key FROM facts WHERE {condition}", *values))
        named = "(id, scope) IN (SELECT id, scope FROM facts WHERE id = ?1 OR listed = ?1) AND scope = ?2"
        versions = store.entries(named, about, scope or "") or store.entries(named, about, "")
        keys = [entry.key for entry in versions if entry.key in visible]
        keys = keys or list(islice((key for key in store.matching(about) if key in visible), 1))
        if not keys:
            raise InputError(f"{path} has no fact with the id or the words {about!r}; a scoped one needs --scope")
        entries = store.entries(_RELATIVES, json.dumps(keys), json.dumps(keys))
        return _stories(
            store, sorted(entries, key=lambda entry: (entry.until is None, entry.until, entry.since, entry.key))
        )


def _scope_or_all(scope: str | None) -> View:
    return View(scope or None, all_scopes=scope is None)


def _stories(store: FactStore, entries: Sequence[LedgerEntry]) -> list[dict[str, Any]]:
    now, others = store.now(), store.entries_of({key for e in entries for key in (e.replaces, e.successor) if key})
    ids = {key: entry.id for key, entry in others.items()}
    return [
        {
            "id": entry.id,
            "scope": entry.fact.scope,
            "source": entry.source,
            "text": entry.fact.text,
            "place": _place(entry, now),
            "label": entry.label,
            "decided_by": entry.by,
            "reason": entry.reason or "it is not routed yet",
            "valid_from": entry.since or None,
            "valid_until": entry.until,
            "supersedes": ids.get(entry.replaces or 0),
            "superseded_by": ids.get(entry.successor or 0),
            "probe": entry.probe and vars(entry.probe),
            "profile": entry.is_standing,
            "turns": list(entry.turns),
        }
        for entry in entries
    ]


def _place(entry: LedgerEntry, now: str) -> str:
    if entry.until is None or entry.until > now:
        return entry.place
    return "superseded" if entry.successor else "ended"


@dataclass(frozen=True)
class Listed:
    """A fact that has not ended, or a turn. `metadata["kind"]` tells which."""

    id: str
    text: str
    scope: str | None
    source: str
    metadata: dict[str, Any]

    @classmethod
    def of_fact(cls, entry: LedgerEntry) -> "Listed":
        return cls(entry.id, entry.fact.text, entry.fact.scope, entry.source, entry.fields)

    @classmethod
    def of_turn(cls, turn: StoredTurn) -> "Listed":
        return cls(turn.id, turn.text, turn.scope or None, turn.source, turn.fields)


def list_memories(store: FactStore, view: View, limit: int, offset: int) -> list[Listed]:
    """Return one page of the view's facts and turns, in order of arrival."""
    row_limit = -1 if view.is_filtered else offset + limit

    def first(table: str, condition: str) -> str:
        return f"key IN (SELECT key FROM {table} WHERE {condition} ORDER BY key LIMIT ?)"

    (of_facts, scope), (of_turns, owner) = facts_in(view), view.owner_condition("turns")
    with store.reading():
        entries = store.entries(first("facts", f"{of_facts} AND {IN_FORCE}"), *scope, store.now(), row_limit)
        turns = store.turns.select(first("turns", f"{of_turns} AND {IS_CURRENT}"), *owner, row_limit)
    listed_facts = ((entry.key, Listed.of_fact(entry)) for entry in entries)
    listed_turns = ((turn.key, Listed.of_turn(turn)) for turn in turns)
    listed = (
        item for _, item in merge(listed_facts, listed_turns, key=lambda pair: pair[0]) if view.admits(item.metadata)
    )
    return [*islice(listed, offset, offset + limit)]


def memory_named(store: FactStore, view: View, id: str) -> Listed | None:
    """Return the turn or the fact that `list_memories` gives under this id. A scope's own comes before a shared one."""
    (of_facts, scope), (of_turns, owner) = facts_in(view), view.owner_condition("turns")
    with store.reading():
        entries = store.entries(f"? IN (id, listed) AND {of_facts} AND {IN_FORCE}", id, *scope, now := store.now())
        turns = store.turns.select(f"id = ? AND {of_turns} AND {IS_CURRENT}", id, *owner)
    entries.sort(key=lambda entry: (bool(entry.fact.scope), entry.holds_at(now)))
    found = [
        item for item in (*map(Listed.of_fact, entries), *map(Listed.of_turn, turns)) if view.admits(item.metadata)
    ]
    if len({item.scope for item in found if item.scope}) > 1:
        raise InputError(f"{id!r} names memories in several scopes; name one")
    return found[-1] if found else None


def all_about(store: FactStore | None, path: Path, scope: str) -> dict[str, Any]:
    """Report all that is held of one scope: every version of its facts, its turns, and the chats that are queued."""
    chats = (chat.conversation for entry in queued_entries(path) if (chat := read_entry(path, entry)))
    queued = [asdict(conversation) for conversation in chats if conversation.scope == scope]
    if store is None:
        return {"scope": scope, "facts": [], "turns": [], "queued": queued}
    with store.reading():
        entries, turns = store.entries("scope = ?", scope), store.turns.select("scope = ?", scope)
        pairs = zip(entries, _stories(store, entries), strict=True)
        facts = [story | {"arrived": entry.arrived, "record": asdict(entry.fact)} for entry, story in pairs]
    return {"scope": scope, "facts": facts, "turns": [vars(Listed.of_turn(turn)) for turn in turns], "queued": queued}
