"""Model outputs and training checkpoints, by content. The folder can be deleted at any time."""

import hashlib
import os
from collections.abc import Callable
from pathlib import Path

from agentmem_stores.atomic import write_file

CHECKPOINTS = "checkpoints"


def cache_folder() -> Path:
    """`$AGENTMEM_CACHE`, or `agentmem` in the user's cache folder."""
    if chosen := os.environ.get("AGENTMEM_CACHE"):
        return Path(chosen)
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "agentmem"


class Cache:
    """Bytes by content hash. An entry carries its checksum, so a damaged one reads as missing."""

    def __init__(self, section: str) -> None:
        self.folder = cache_folder() / section

    def get(self, key: str) -> bytes | None:
        try:
            entry = (self.folder / key).read_bytes()
        except FileNotFoundError:
            return None
        checksum, data = entry[:32], entry[32:]
        return data if hashlib.sha256(data).digest() == checksum else None

    def put(self, key: str, data: bytes) -> None:
        write_file(self.folder / key, hashlib.sha256(data).digest() + data)

    def remove(self, key: str) -> None:
        (self.folder / key).unlink(missing_ok=True)

    def get_or_make(self, key: str, make: Callable[[], bytes]) -> bytes:
        if (data := self.get(key)) is None:
            self.put(key, data := make())
        return data
