"""The queries that decide which episodes count as evidence.

An episode does not count if its task is held out, or if it is only the beginning of a longer copy of the same run.
"""

import json
from collections.abc import Collection, Sequence

from agentmem_stores.collection.reading import LISTED
from agentmem_stores.guidelines.database import GuidelineStore
from agentmem_stores.guidelines.records import EpisodeIdentity
from agentmem_stores.guidelines.schema import OPENING, TIP


def all_identities(store: GuidelineStore) -> dict[str, EpisodeIdentity]:
    return _identities(store, "1")


def identities_of(store: GuidelineStore, ids: Collection[str]) -> dict[str, EpisodeIdentity]:
    return _identities(store, f"id {LISTED}", json.dumps([*ids]))


def identities_starting_at(
    store: GuidelineStore, first_states: Sequence[str], through: str
) -> dict[str, EpisodeIdentity]:
    """Return the episodes that start at one of these states and pass `through` another, unless that is empty."""
    return _identities(store, f"{OPENING} {LISTED} AND instr(identity, ?)", json.dumps(first_states), through)


def possible_beginnings_of(store: GuidelineStore, ids: Collection[str]) -> list[str]:
    """Return the unfinished episodes that still count, and that stop at a state which one of `ids` passes through."""
    states = f"SELECT value FROM episodes AS new, json_each(new.identity, '$.states') WHERE new.id {LISTED}"
    is_open = "NOT json_extract(identity, '$.size[1]') AND id NOT IN uncounted"
    return store.column(f"SELECT id FROM episodes WHERE {TIP} IN ({states}) AND {is_open}", json.dumps([*ids]))


def put_held_out(store: GuidelineStore, task_hash: str) -> None:
    store.run("INSERT OR IGNORE INTO held_out VALUES (?)", task_hash)


def held_out_hashes(store: GuidelineStore) -> set[str]:
    return set(store.column("SELECT hash FROM held_out"))


def without_held_out(store: GuidelineStore, ids: Collection[str]) -> set[str]:
    """Return the stored episodes among `ids` whose task is not held out."""
    sql = f"""SELECT id FROM episodes WHERE id {LISTED}
              AND NOT EXISTS (SELECT 1 FROM json_each(identity, '$.names') WHERE value IN held_out)"""
    return set(store.column(sql, json.dumps([*ids])))


def mark_uncounted(store: GuidelineStore, id: str) -> None:
    store.run("INSERT OR IGNORE INTO uncounted VALUES (?)", id)


def uncounted_ids(store: GuidelineStore) -> set[str]:
    return set(store.column("SELECT episode FROM uncounted"))


def _identities(store: GuidelineStore, condition: str, *parameters: object) -> dict[str, EpisodeIdentity]:
    with store.decoding():
        rows = store.each(f"SELECT id, identity FROM episodes WHERE {condition} ORDER BY id", *parameters)
        return {id: EpisodeIdentity(**json.loads(identity)) for id, identity in rows}
