"""Bringing a store of an earlier format up to date. A writer does so in the file, and a reader in a private copy."""

import json
from collections import defaultdict
from contextlib import suppress
from dataclasses import replace
from typing import Any

from agentmem_stores.collection.database import Database
from agentmem_stores.collection.reading import LISTED
from agentmem_stores.facts.marks import store_marks
from agentmem_stores.facts.places import first_taught, undo_rounds_from, unroute
from agentmem_stores.facts.records import clock, fact_from_json, fact_hash
from agentmem_stores.facts.schema import ADDED_IN
from agentmem_stores.facts.timeline import paired_keys, settle
from agentmem_stores.facts.topics import id_topic, stated_topics
from agentmem_stores.sources.fields import Fields
from agentmem_stores.sources.kinds import Fact
from agentmem_stores.sources.owners import owner_of, stored_scope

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
    for statement in (statement for added, listed in ADDED_IN.items() if added > version for statement in listed):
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
