"""Sparing a large log a second parse, by caching what the first one reported.

An entry's key holds the log's content, the readers' code, and all that the store has from that log. So an entry is
found only if reading the log again would change nothing.
"""

import hashlib
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from functools import cache
from pathlib import Path

from agentmem_stores.guidelines.database import Draft
from agentmem_stores.guidelines.episodes import stored_from
from agentmem_stores.guidelines.reply_cache import SHARED, cache_reply, cached_reply
from agentmem_stores.hashing import content_hash
from agentmem_stores.sources.trajectories import formats
from agentmem_stores.sources.trajectories.coding_agents import is_part_of_event_folder

_LEAST_BYTES = 2**16  # a smaller log is parsed about as quickly as its entry is written


@dataclass
class LogReport:
    """What reading one log adds to a build's report. `episodes` are (id, format, number of tool calls).

    `gaps` are the parts that every one of them lacks. The last three are as in `Findings`.
    """

    episodes: list[tuple[str, str, int]] = field(default_factory=list)
    gaps: list[str] = field(default_factory=list)
    skipped: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)


class CachedReport:
    """`settings` are all else that decides how the log is read."""

    def __init__(self, draft: Draft, path: Path, origin: str, *settings: object) -> None:
        self._draft, self._origin = draft, origin
        with path.open("rb") as file:
            content = hashlib.file_digest(file, "sha256").digest()
        self._log_key = content_hash(content, _readers_hash(), str(path), origin, settings)

    @staticmethod
    def suits(path: Path) -> bool:
        return path.is_file() and path.stat().st_size >= _LEAST_BYTES and not is_part_of_event_folder(path)

    def get(self) -> LogReport | None:
        entry = cached_reply(SHARED, self._key())
        return LogReport(**entry) if entry else None

    def put(self, report: LogReport) -> None:
        with suppress(OSError):  # a cache may be read-only
            cache_reply(SHARED, self._key(), asdict(report))

    def _key(self) -> str:
        return content_hash(self._log_key, stored_from(self._draft, self._origin))


@cache
def _readers_hash() -> str:
    return content_hash(*(path.read_bytes() for path in sorted(Path(formats.__file__).parent.glob("*.py"))))
