"""How an artifact names a model that is a local folder.

An artifact gets shared, so it holds only the way from its own folder to the model's. That way is lost if the artifact
moves alone, so the user's cache also remembers where each such model was.
"""

import os
from contextlib import suppress
from pathlib import Path

from agentmem_stores.cache import Cache
from agentmem_stores.hashing import content_hash

_FOLDERS = "models"


def stored_location(location: str, folder: Path, fingerprint: str = "") -> str:
    """Return what an artifact in `folder` stores for a hub id or an absolute path."""
    if not Path(location).is_absolute():
        return location
    stored = "./" + os.path.relpath(location, folder.resolve())
    with suppress(OSError):  # a cache may be read-only
        Cache(_FOLDERS).put(_key(stored, fingerprint), os.fsencode(location))
    return stored


def found_location(stored: str, folder: Path, fingerprint: str = "") -> str:
    """Return the hub id or the absolute path that an artifact in `folder` means."""
    if not stored.startswith("."):
        return stored
    if Path(beside := os.path.normpath(folder.resolve() / stored)).is_dir():
        return beside
    with suppress(OSError):
        if (known := Cache(_FOLDERS).get(_key(stored, fingerprint))) and Path(os.fsdecode(known)).is_dir():
            return os.fsdecode(known)
    return beside


def _key(stored: str, fingerprint: str) -> str:
    return content_hash(fingerprint or os.fsencode(stored))
