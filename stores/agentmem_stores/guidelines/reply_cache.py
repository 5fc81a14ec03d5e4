"""Cached replies, filed under the episodes that the model saw, so that retracting one erases them."""

import json
import shutil
from collections.abc import Collection
from typing import Any

from agentmem_stores.cache import Cache, cache_folder

SHARED = "shared"
"""For calls that show guidelines, and so may derive from any episode. Every retraction empties it."""
_SECTION = "guidelines"


def cached_reply(owner: str, key: str) -> dict[str, Any] | None:
    data = Cache(f"{_SECTION}/{owner}").get(key)
    return None if data is None else dict(json.loads(data))


def cache_reply(owner: str, key: str, entry: dict[str, Any], beside: str = "") -> None:
    """`beside` is a second episode that the call showed. It gets a note of where the reply is."""
    if beside:
        Cache(f"{_SECTION}/{beside}").put(f"{owner}.{key}", b"")
    Cache(f"{_SECTION}/{owner}").put(key, json.dumps(entry).encode())


def erase_calls(episodes: Collection[str]) -> None:
    root = cache_folder() / _SECTION
    # Ids come from a store, which may be someone else's.
    for folder in (root / name for name in (*episodes, SHARED) if name.isalnum() and (root / name).is_dir()):
        for owner, _, key in (note.name.partition(".") for note in folder.glob("[!.]*.*")):
            (root / owner / key).unlink(missing_ok=True)
        shutil.rmtree(folder)
