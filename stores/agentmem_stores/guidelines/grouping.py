"""The records that change how findings are grouped into guidelines.

A link says that two findings are paraphrases. A delta is an operation that updates, merges or removes a guideline.
"""

import json
from collections.abc import Sequence

from agentmem_stores.collection.reading import LISTED
from agentmem_stores.guidelines.database import GuidelineStore


def put_link(store: GuidelineStore, key: str, other_key: str) -> None:
    store.run("INSERT OR IGNORE INTO links VALUES (?, ?)", *sorted((key, other_key)))


def read_links(store: GuidelineStore) -> list[tuple[str, str]]:
    return store.run("SELECT one, other FROM links")


def put_delta(store: GuidelineStore, episode: str, op: str, key: str, target_key: str) -> None:
    """Record an operation on the finding `key`. An update or a merge folds it into `target_key`."""
    store.run("INSERT OR IGNORE INTO deltas VALUES (NULL, ?, ?, ?, ?)", episode, op, key, target_key)


def read_deltas(store: GuidelineStore) -> list[tuple[str, str, str]]:
    """Return (op, key, target key) for each delta, oldest first, unless its episode does not count as evidence."""
    return store.run("SELECT op, key, other FROM deltas WHERE episode NOT IN uncounted ORDER BY number")


def has_deltas_on(store: GuidelineStore, keys: Sequence[str]) -> bool:
    return bool(store.value(f"SELECT 1 FROM deltas WHERE key {LISTED}", json.dumps(keys)))
