"""Exhaustive cosine search over vectors in SQLite. A scope's vectors are cached, so only new rows are read."""

import json
from collections.abc import Callable, Collection, Sequence

import numpy as np
from cachetools import LRUCache

from agentmem_stores.artifact import Array
from agentmem_stores.collection.database import Database, damaged
from agentmem_stores.collection.records import View

_CACHED_BYTES = 2**30
_ROWS_A_READ = 8192
_WIDENING = 8  # if too few of the nearest rows may be found, so many times more are tried

KeyFilter = Callable[[str], Collection[int]]
"""A function that takes keys as a JSON list, and returns those that still exist and may be found."""


class _ScopeVectors:
    """Keys [N] and vectors [N, width], with room to grow."""

    def __init__(self, width: int) -> None:
        self.keys, self.vectors, self.count = np.zeros(0, np.int64), np.zeros((0, width), np.float32), 0

    def extend(self, keys: Sequence[int], vectors: Array) -> None:
        start, self.count = self.count, self.count + len(keys)
        if self.count > len(self.keys):
            spare = self.count - len(self.keys) + self.count // 2
            self.keys, self.vectors = np.pad(self.keys, (0, spare)), np.pad(self.vectors, ((0, spare), (0, 0)))
        self.keys[start : self.count], self.vectors[start : self.count] = keys, vectors


class VectorScan:
    """A search over the SQL query `rows`, which selects a key, a scope and an fp16 vector.

    The vector under a key must never change. With `shares_unscoped`, every scope also sees the rows that have none.
    """

    def __init__(self, database: Database, width: int, rows: str, *, shares_unscoped: bool) -> None:
        self._database, self._width, self._rows, self._shares_unscoped = database, width, rows, shares_unscoped
        self._blocks = LRUCache[str | None, _ScopeVectors](_CACHED_BYTES, _cached_size)

    def nearest(self, query: Array, count: int, view: View, key_filter: KeyFilter) -> dict[int, float]:
        """Return the `count` highest dot products with `query` [width] in the view's scopes, by key, best first."""
        scopes = {view.scope or "", ""} if self._shares_unscoped else {view.scope or ""}
        blocks = [self._block(scope) for scope in ([None] if view.all_scopes else scopes)]
        keys = np.concatenate([block.keys[: block.count] for block in blocks])
        products = np.concatenate([block.vectors[: block.count] @ query for block in blocks])
        size = 2 * count
        while True:
            top = np.argpartition(-products, size)[:size] if size < len(keys) else np.arange(len(keys))
            top = top[np.lexsort((-keys[top], -products[top]))]
            passed = set(key_filter(json.dumps(keys[top].tolist())))
            if len(passed) >= count or size >= len(keys):
                pairs = zip(keys[top].tolist(), products[top].tolist(), strict=True)
                return dict([pair for pair in pairs if pair[0] in passed][:count])
            size *= _WIDENING

    def drop(self, scope: str) -> None:
        """Let go of the vectors that are cached for a scope, after some of its rows were erased."""
        for name in (scope, None):
            self._blocks.pop(name, None)

    def _block(self, scope: str | None) -> _ScopeVectors:
        block = self._blocks.get(scope) or _ScopeVectors(self._width)
        in_scope = "?1 IS NULL" if scope is None else "scope = ?1"
        sql = f"SELECT key, vector FROM ({self._rows}) WHERE {in_scope} AND key > ?2 ORDER BY key LIMIT {_ROWS_A_READ}"
        while rows := self._database.run(sql, scope, int(block.keys[block.count - 1]) if block.count else 0):
            keys, packed = zip(*rows, strict=True)
            block.extend(keys, unpacked(self._database, packed, self._width))
            self._blocks[scope] = block  # the cache measures a value when it is set
        return block


def _cached_size(block: _ScopeVectors) -> int:
    """A search reads a scope and the shared rows, so any two must fit in the cache, however large they are."""
    return min(block.vectors.nbytes, _CACHED_BYTES // 2)


def unpacked(database: Database, packed: Sequence[bytes], width: int) -> Array:
    """Turn fp16 blobs into fp32 vectors [N, width]."""
    try:
        return np.frombuffer(b"".join(packed), "<f2").reshape(len(packed), width).astype(np.float32)
    except (TypeError, ValueError) as error:
        raise damaged(database.folder, "a vector has the wrong size") from error
