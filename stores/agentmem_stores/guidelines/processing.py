"""How far each episode has been processed: by the log readers, by redaction, by the miners and by a model.

An episode's recipe names the model and settings that last read it. It is empty if no model has read the episode.
"""

import json
from collections.abc import Collection

from agentmem_stores.collection.reading import LISTED
from agentmem_stores.guidelines.database import GuidelineStore
from agentmem_stores.sources.trajectories.episode import INFRASTRUCTURE


def mark_all_read_earlier(store: GuidelineStore) -> None:
    """Record that every stored episode was read by an earlier version of the log readers."""
    store.run("INSERT OR IGNORE INTO read_earlier SELECT id FROM episodes")


def read_earlier_at(store: GuidelineStore, origin: str, line: int) -> list[str]:
    """Return the episodes that an earlier version of the readers found at this line of a log."""
    sql = "SELECT episode FROM places WHERE origin = ? AND line = ? AND episode IN read_earlier"
    return store.column(sql, origin, line)


def mark_reread(store: GuidelineStore, id: str) -> None:
    store.run("DELETE FROM read_earlier WHERE episode = ?", id)


def redacted_otherwise(store: GuidelineStore, redaction_glob: str) -> list[str]:
    """Return the episodes whose recorded redaction does not match the glob pattern."""
    return store.column("SELECT id FROM episodes WHERE redaction NOT GLOB ?", redaction_glob)


def set_redaction(store: GuidelineStore, id: str, redaction: str) -> None:
    store.run("UPDATE episodes SET redaction = ? WHERE id = ?", redaction, id)


def enable_mining(store: GuidelineStore, ids: Collection[str]) -> None:
    store.run(f"UPDATE episodes SET is_mined = 1 WHERE NOT is_mined AND id {LISTED}", json.dumps([*ids]))


def minable_among(store: GuidelineStore, ids: Collection[str]) -> list[str]:
    """Return, sorted, the episodes that have mining enabled, count as evidence and had no infrastructure failure."""
    sql = f"SELECT id FROM episodes WHERE id {LISTED} AND is_mined AND outcome != ? AND id NOT IN uncounted ORDER BY id"
    return store.column(sql, json.dumps([*ids]), INFRASTRUCTURE)


def set_recipe(store: GuidelineStore, id: str, recipe: str) -> None:
    store.run("UPDATE episodes SET recipe = ? WHERE id = ?", recipe, id)


def episode_recipes(store: GuidelineStore) -> list[tuple[str, str]]:
    """Return (id, recipe) for every episode that had no infrastructure failure, sorted by id."""
    return store.run("SELECT id, recipe FROM episodes WHERE outcome != ? ORDER BY id", INFRASTRUCTURE)


def recipes_starting_with(store: GuidelineStore, prefix: str) -> set[str]:
    """`prefix` is written into the query, where SQLite turns it into an index range, so it must be a constant."""
    return set(store.column(f"SELECT recipe FROM episodes WHERE recipe GLOB '{prefix}*'"))
