"""The cache of a model's replies. Each is filed under the episodes that it saw, so retracting one erases it."""

import json
import shutil
from collections.abc import Collection
from typing import Any

from agentmem_stores.cache import Cache, cache_folder

SHARED = "shared"
"""The owner of entries that may derive from any episode, such as replies on guidelines. A retraction erases all."""
_SECTION = "guidelines"


def cached_reply(owner: str, key: str) -> dict[str, Any] | None:
    data = Cache(f"{_SECTION}/{owner}").get(key)
    return None if data is None else dict(json.loads(data))


def cache_reply(owner: str, key: str, entry: dict[str, Any], other_episode: str | None = None) -> None:
    """If the prompt also showed an `other_episode`, that episode's folder gets an empty file that names the reply."""
    if other_episode:
        Cache(f"{_SECTION}/{other_episode}").put(f"{owner}.{key}", b"")
    Cache(f"{_SECTION}/{owner}").put(key, json.dumps(entry).encode())


def erase_replies(episodes: Collection[str]) -> None:
    root = cache_folder() / _SECTION
    # The ids come from a store that may be someone else's, so only alphanumeric ones are trusted as folder names.
    for folder in (root / name for name in (*episodes, SHARED) if name.isalnum() and (root / name).is_dir()):
        for owner, _, key in (pointer.name.partition(".") for pointer in folder.glob("[!.]*.*")):
            (root / owner / key).unlink(missing_ok=True)
        shutil.rmtree(folder)
