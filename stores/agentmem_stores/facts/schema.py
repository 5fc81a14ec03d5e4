"""The tables that a fact store has beside those of a collection, and upgrading a store of an earlier format.

A writer upgrades the file, and a reader a private copy of it.
"""

import json
from collections import defaultdict
from contextlib import suppress
from dataclasses import replace
from typing import Any

from agentmem_stores.collection.database import TOKENIZER, Database
from agentmem_stores.collection.reading import LISTED
from agentmem_stores.facts.records import clock, fact_from_json, fact_hash, id_topic, stated_topics, store_marks
from agentmem_stores.facts.timeline import first_taught, paired_keys, settle, undo_rounds_from, unroute
from agentmem_stores.sources.fields import Fields
from agentmem_stores.sources.kinds import Fact
from agentmem_stores.sources.owners import owner_of, stored_scope

# `listed` is a fact's id in the searchable layer while it is there.
# `judged_at` is the version of the adapter that was in use when the fact was routed.
_FIRST_TABLES = f"""
CREATE TABLE facts (
    key INTEGER PRIMARY KEY AUTOINCREMENT, id TEXT NOT NULL, hash TEXT NOT NULL UNIQUE, scope TEXT NOT NULL,
    fact TEXT NOT NULL, spaced TEXT NOT NULL, source TEXT NOT NULL, arrived TEXT NOT NULL,
    valid_from TEXT, subject TEXT NOT NULL,
    place TEXT NOT NULL DEFAULT 'stored', label TEXT, decided_by TEXT, reason TEXT NOT NULL DEFAULT '', probe TEXT,
    since TEXT NOT NULL DEFAULT '', until TEXT, replaces INTEGER, successor INTEGER,
    judged_at INTEGER NOT NULL DEFAULT 0, mistaken INTEGER NOT NULL DEFAULT 0, listed TEXT
);
CREATE TABLE fact_vectors (fact INTEGER PRIMARY KEY, vector BLOB NOT NULL);
CREATE TABLE claims (
    topic TEXT NOT NULL, fact INTEGER NOT NULL, scope TEXT NOT NULL, value TEXT NOT NULL, exclusive INTEGER NOT NULL,
    since TEXT NOT NULL DEFAULT '', until TEXT, replaces INTEGER, successor INTEGER, PRIMARY KEY (topic, scope, fact)
) WITHOUT ROWID;
CREATE TABLE samples (
    version INTEGER NOT NULL, fact INTEGER NOT NULL, need REAL NOT NULL, stale REAL NOT NULL, small BLOB,
    large BLOB NOT NULL, PRIMARY KEY (version, fact)
);
CREATE TABLE rounds (
    version INTEGER PRIMARY KEY AUTOINCREMENT, last_key INTEGER NOT NULL, checksum TEXT,
    tainted INTEGER NOT NULL DEFAULT 0
);
CREATE TABLE taught (fact INTEGER NOT NULL, version INTEGER NOT NULL, PRIMARY KEY (fact, version)) WITHOUT ROWID;
CREATE TABLE moves (version INTEGER NOT NULL, fact INTEGER NOT NULL, place TEXT NOT NULL, reason TEXT NOT NULL);
CREATE INDEX facts_by_id ON facts (id);
CREATE INDEX facts_by_scope ON facts (scope);
CREATE INDEX facts_by_listing ON facts (listed);
CREATE INDEX facts_due ON facts (until) WHERE listed IS NOT NULL AND until IS NOT NULL;
CREATE INDEX claims_by_fact ON claims (fact);
CREATE VIRTUAL TABLE fact_words USING fts5(
    spaced, content=facts, content_rowid=key, tokenize='{TOKENIZER}'
);
"""

# Format 2 added these tables. A turn's `exchange` is the key of the user's turn that opens its exchange, and `previous`
# is the key of the exchange before. `digest` identifies the turn in a longer copy of its conversation.
# `is_read` means that no model needs to write facts from it any more.
# `routed` counts how often each fact occurred in a file when that file was last routed.
# A fact that was added directly, from no file, has the origin ''.
_SECOND_TABLES = f"""
CREATE TABLE turns (
    key INTEGER PRIMARY KEY AUTOINCREMENT, id TEXT NOT NULL, scope TEXT NOT NULL, conversation TEXT NOT NULL,
    exchange INTEGER NOT NULL, previous INTEGER, role TEXT NOT NULL, speaker TEXT NOT NULL, date TEXT NOT NULL,
    digest TEXT NOT NULL, occurrence INTEGER NOT NULL, is_read INTEGER NOT NULL, source TEXT NOT NULL,
    metadata TEXT NOT NULL, text TEXT NOT NULL, UNIQUE (id, scope)
);
CREATE TABLE passages (
    key INTEGER PRIMARY KEY AUTOINCREMENT, turn INTEGER NOT NULL, exchange INTEGER NOT NULL, scope TEXT NOT NULL,
    role TEXT NOT NULL, text TEXT NOT NULL, spaced TEXT NOT NULL, vector BLOB NOT NULL
);
CREATE TABLE fact_turns (fact INTEGER NOT NULL, turn INTEGER NOT NULL, PRIMARY KEY (fact, turn)) WITHOUT ROWID;
CREATE TABLE fact_ends (fact INTEGER PRIMARY KEY, until TEXT NOT NULL);
CREATE TABLE profile (fact INTEGER PRIMARY KEY, scope TEXT NOT NULL);
CREATE TABLE routed (
    origin TEXT NOT NULL, hash TEXT NOT NULL, count INTEGER NOT NULL, PRIMARY KEY (origin, hash)
) WITHOUT ROWID;
CREATE VIRTUAL TABLE passage_words USING fts5(
    spaced, content=passages, content_rowid=key, tokenize='{TOKENIZER}'
);
CREATE INDEX turns_by_conversation ON turns (conversation, scope);
CREATE INDEX turns_by_digest ON turns (digest, scope, conversation);
CREATE INDEX turns_by_scope ON turns (scope, date);
CREATE INDEX turns_by_exchange ON turns (exchange);
CREATE INDEX turns_by_previous ON turns (previous);
CREATE INDEX passages_by_scope ON passages (scope, role);
CREATE INDEX passages_by_exchange ON passages (exchange);
CREATE INDEX fact_turns_by_turn ON fact_turns (turn);
CREATE INDEX profile_by_scope ON profile (scope);
CREATE INDEX facts_by_successor ON facts (successor) WHERE successor IS NOT NULL;
CREATE INDEX facts_unrouted ON facts (key) WHERE label IS NULL
"""

# Format 3 added these. `departures` has the time at which a fact left its files, `tombstones` the digests of what was
# erased, and `taken_entries` the queue's entries that are stored but may not be removed yet.
_THIRD_TABLES = """
CREATE TABLE departures (fact INTEGER PRIMARY KEY, until TEXT NOT NULL);
CREATE TABLE tombstones (digest TEXT PRIMARY KEY, erased TEXT NOT NULL) WITHOUT ROWID;
CREATE TABLE taken_entries (name TEXT PRIMARY KEY) WITHOUT ROWID;
CREATE INDEX routed_by_hash ON routed (hash);
ALTER TABLE turns DROP COLUMN occurrence;
ALTER TABLE rounds DROP COLUMN tainted
"""
_ADDED_IN = {2: _SECOND_TABLES.split(";"), 3: _THIRD_TABLES.split(";")}
# A new store takes the same steps as an upgraded one, so that the two cannot differ.
TABLES = ";".join([_FIRST_TABLES, _SECOND_TABLES, _THIRD_TABLES])

# Earlier formats gave a fact an exclusive claim only if it had one value at a time. Every fact also had one on its id,
# and one that said whether it is a denial, so those two show nothing.
_VALUE_OF_A_SINGLE_VALUED_FACT = """
SELECT value FROM claims WHERE fact = ? AND exclusive AND topic != ? AND value NOT IN ('["False"]', '["True"]')
ORDER BY length(value) LIMIT 1
"""


def upgrade(database: Database) -> set[int]:
    """Upgrade the ledger, inside the caller's transaction. Return the keys of the facts that may have to be listed."""
    version = database.setting("format", int)
    holding_forgotten = database.value("SELECT min(version) FROM rounds WHERE tainted")
    for statement in (statement for added, listed in _ADDED_IN.items() if added > version for statement in listed):
        database.run(statement)
    facts = {key: fact_from_json(text) for key, text in database.run("SELECT key, fact FROM facts")}
    if version == 1:  # it stored each fact's `valid_until`, but did not act on it
        for key, fact in facts.items():
            store_marks(database, key, fact)
    database.run("INSERT OR IGNORE INTO routed SELECT '', hash, 1 FROM facts WHERE source NOT LIKE '%:%'")
    were_superseded = database.column("SELECT key FROM facts WHERE successor IS NOT NULL")
    owned = _give_facts_to_owners(database, facts, _give_conversations_to_owners(database))
    _keep_only_stated_claims_exclusive(database, facts)
    topics = database.run("SELECT topic, scope FROM claims WHERE exclusive GROUP BY 1, 2 HAVING count(*) > 1")
    settle(database, topics, facts)
    unsafe = [*first_taught(database, owned).values(), holding_forgotten]
    undo_rounds_from(database, min(filter(None, unsafe), default=None))
    revived = database.column(
        f"SELECT key FROM facts WHERE successor IS NULL AND key {LISTED}", json.dumps(were_superseded)
    )
    needed = json.dumps([*revived, *owned, *paired_keys(database, revived)])
    unroute(database, database.column(f"SELECT key FROM facts WHERE place != 'stored' AND key {LISTED}", needed))
    return set(facts)


def upgrade_copy(database: Database) -> None:
    """Upgrade a reader's copy. Recall needs only a listed fact's record, so no vectors are written beside the store."""
    upgrade(database)
    lacking = "listed IS NULL AND place = 'stored' AND (until IS NULL OR until > ?)"
    for key, id in database.run(f"SELECT key, id FROM facts WHERE {lacking}", clock()):
        name = f"{id}@{key}" if database.value("SELECT 1 FROM records WHERE id = ?", id) else id
        database.run("UPDATE facts SET listed = ? WHERE key = ?", name, key)
        database.run(
            "INSERT INTO records SELECT NULL, listed, hash, '', scope, '{}', source, '' FROM facts WHERE key = ?", key
        )


def _keep_only_stated_claims_exclusive(database: Database, facts: dict[int, Fact]) -> None:
    """Earlier formats also superseded on what a sentence seemed to mean. Those claims now only link facts."""
    stated: list[tuple[str, int, str]] = []
    for key, fact in facts.items():
        topics = stated_topics(fact)
        if topics and (value := database.value(_VALUE_OF_A_SINGLE_VALUED_FACT, key, id_topic(fact))):
            stated += [(topic, key, value) for topic in topics]
    database.run("UPDATE claims SET exclusive = 0, since = '', until = NULL, replaces = NULL, successor = NULL")
    executemany = database.connection.executemany
    ids = ((id_topic(fact), key) for key, fact in facts.items() if fact.id)
    executemany("UPDATE claims SET exclusive = 1 WHERE topic = ? AND fact = ?", ids)
    executemany(
        "INSERT OR REPLACE INTO claims (topic, fact, scope, value, exclusive) SELECT ?1, key, scope, ?3, 1 FROM facts "
        "WHERE key = ?2",
        stated,
    )


def _give_conversations_to_owners(database: Database) -> dict[int, str]:
    """Put each unscoped conversation that names one owner in that scope. Return the owners of their facts, by key."""
    owners = defaultdict[str, set[str]](set)
    for conversation, metadata in database.run("SELECT DISTINCT conversation, metadata FROM turns WHERE scope = ''"):
        owners[conversation] |= {owner} if (owner := _owner(json.loads(metadata))) else set()
    facts: dict[int, str] = {}
    is_taken = "SELECT 1 FROM turns WHERE conversation = ? AND scope = ? LIMIT 1"
    for conversation, names in owners.items():
        if len(names) != 1 or database.value(is_taken, conversation, owner := names.pop()):
            continue
        sql = "UPDATE OR IGNORE turns SET scope = ? WHERE conversation = ? AND scope = '' RETURNING key"
        turns = json.dumps(database.column(sql, owner, conversation))
        database.run(f"UPDATE passages SET scope = ? WHERE exchange {LISTED}", owner, turns)
        facts |= dict.fromkeys(database.column(f"SELECT fact FROM fact_turns WHERE turn {LISTED}", turns), owner)
    return facts


def _give_facts_to_owners(database: Database, facts: dict[int, Fact], known: dict[int, str]) -> list[int]:
    """Put each shared fact whose record names an owner in that scope, and return the keys of those that moved."""
    named = {
        key: owner for key, fact in facts.items() if fact.extra and not fact.scope and (owner := _owner(fact.extra))
    }
    for key, scope in (owners := named | known).items():
        before, after = fact_hash(facts[key]), fact_hash(fact := replace(facts[key], scope=scope))
        database.run("UPDATE facts SET scope = ?, fact = ? WHERE key = ?", scope, json.dumps(vars(fact)), key)
        database.run("UPDATE records SET scope = ? WHERE id = (SELECT listed FROM facts WHERE key = ?)", scope, key)
        for table in ("claims", "profile"):
            database.run(f"UPDATE {table} SET scope = ? WHERE fact = ?", scope, key)
        for table in ("facts", "routed"):
            database.run(f"UPDATE OR IGNORE {table} SET hash = ? WHERE hash = ?", after, before)
    return [*owners]


def _owner(metadata: dict[str, Any]) -> str | None:
    with suppress(ValueError):  # these fields were not checked when they were stored
        return stored_scope(owner_of(Fields(metadata, ()), None))
    return None
