"""Which facts were in which files, when each file was last routed. A file is named by its origin."""

import json
from collections.abc import Iterable

from agentmem_stores.collection.database import Database
from agentmem_stores.collection.reading import LISTED


class Files:
    def __init__(self, database: Database) -> None:
        self._database = database

    def counts(self, origin: str) -> dict[str, int]:
        """Return how often each fact, by hash, occurred in this file when the file was last routed."""
        return dict(self._database.run("SELECT hash, count FROM routed WHERE origin = ?", origin))

    def origins(self) -> list[str]:
        """Return the files that facts were routed from. This takes one step for each file, and not for each fact."""
        sql = """WITH RECURSIVE files(origin) AS (
                     SELECT '' UNION ALL
                     SELECT (SELECT min(origin) FROM routed WHERE origin > files.origin) FROM files
                     WHERE origin IS NOT NULL
                 ) SELECT origin FROM files WHERE origin > ''"""
        return self._database.column(sql)

    def origins_of(self, hash: str) -> list[str]:
        return self._database.column("SELECT origin FROM routed WHERE hash = ?", hash)

    def rows(self, origins: Iterable[str], scope: str | None, now: str) -> list[tuple[str, str, int, bool]]:
        """Return (origin, hash, count, whether the fact has not ended) for these files' facts, or only a scope's."""
        sql = f"""SELECT origin, hash, count, until IS NULL OR until > ? FROM routed CROSS JOIN facts USING (hash)
                  WHERE origin {LISTED} AND (?3 IS NULL OR scope = ?3)"""
        return self._database.run(sql, now, json.dumps([*origins]), scope)

    def departed_keys(self, keys: Iterable[int]) -> set[int]:
        return set(self._database.column(f"SELECT fact FROM departures WHERE fact {LISTED}", json.dumps([*keys])))
