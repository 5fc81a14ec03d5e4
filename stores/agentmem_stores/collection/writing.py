"""Changing a collection. Vectors are added batch by batch, and one last transaction makes the records visible."""

import json
import shutil
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import numpy as np
from filelock import FileLock, Timeout

from agentmem_stores.artifact import Array
from agentmem_stores.artifact_kinds import artifact_kind
from agentmem_stores.atomic import LOCK, close_to_others, require_writable
from agentmem_stores.collection import shards
from agentmem_stores.collection.database import DATABASE, create_database, sqlite_errors
from agentmem_stores.collection.index import INDEX, renew_index
from agentmem_stores.collection.reading import LISTED, Collection
from agentmem_stores.collection.records import Chunk, Record, Space, filterable
from agentmem_stores.collection.tombstones import bury
from agentmem_stores.collection.words import spaced
from agentmem_stores.errors import ArtifactError, InputError

REBUILD = ".rebuild"
"""The folder inside a store in which it is encoded anew."""
_UNUSED_SHARE_KEPT = 0.5  # a shard is written again once more of it than this is unused


@contextmanager
def write_lock(path: Path, on_wait: Callable[[], None] = lambda: None) -> Iterator[None]:
    """Hold the lock that admits one writer at a time. Readers do not take it."""
    require_writable(path)
    path.mkdir(parents=True, exist_ok=True)
    lock = FileLock(path / LOCK)
    try:
        held = lock.acquire(timeout=0)
    except Timeout:
        on_wait()
        held = lock.acquire()
    with held:
        yield


def require_vacant(path: Path) -> None:
    """Refuse to start a store where it would take over other files."""
    if (path / shards.SHARDS).exists() and (path / LOCK).exists():
        raise ArtifactError(f"{path / DATABASE} is missing; restore it, or remove {path} and build it again")
    if taken := [name for name in (shards.SHARDS, INDEX) if (path / name).exists()]:
        raise InputError(f"--out {path} is not a store, yet has {taken[0]}; choose another folder")


def make_private(store: Path) -> None:
    """Leave a store that exists to its owner alone. If its folder holds other files too, the folder stays open."""
    own = {DATABASE, INDEX, shards.SHARDS}
    is_alone = all(path.name in own or path.name.startswith((".", DATABASE)) for path in store.iterdir())
    (store / shards.SHARDS).mkdir(exist_ok=True)
    for path in [store] if is_alone else [store / DATABASE, store / shards.SHARDS]:
        close_to_others(path)


class CollectionWriter(Collection):
    """A collection, open for writing. The caller holds `write_lock`."""

    _has_deleted = False

    def __init__(self, path: Path, kind: str | None = None) -> None:
        super().__init__(path, kind)
        self.database.remove_stand_in()  # a killed erasure may have left it
        if self.database.value("SELECT 1 FROM settings WHERE name = 'erasing'"):
            self._finish_erasing()
        shards.remove_unlisted_files(self.database)

    @classmethod
    def create(cls, path: Path, kind: str, space: Space, settings: Mapping[str, Any]) -> "CollectionWriter":
        create_database(path, kind, space, settings)
        return cls(path, kind)

    def known_vectors(self, hashes: Sequence[str]) -> set[str]:
        return set(self.database.column(f"SELECT hash FROM vectors WHERE hash {LISTED}", json.dumps(hashes)))

    def add_vectors(self, hashes: Sequence[str], vectors: Array) -> None:
        """Store vectors [N, width] ahead of their chunks. If the job is killed, its next run reuses them."""
        database = self.database
        with database.transaction(write=True):
            first = (database.value("SELECT seq FROM sqlite_sequence WHERE name = 'vectors'") or 0) + 1
            name = shards.write_shard(database, np.arange(first, first + len(hashes)), vectors)
            rows = ((key, hash, name) for key, hash in enumerate(hashes, first))
            database.connection.executemany("INSERT INTO vectors VALUES (?, ?, ?)", rows)

    def commit(
        self,
        put: Iterable[tuple[Record, Sequence[Chunk]]] = (),
        erase: Sequence[str] = (),
        moved: Iterable[tuple[str, str, str]] = (),
        location: str | None = None,
        *,
        forgets: bool = False,
    ) -> None:
        """Add or replace records, whose vectors are stored already, and erase others by id, all as one change.

        `moved` has (source, origin, id) for each record that is unchanged but for where it came from. `location` is a
        new location of the encoder. With `forgets`, later builds keep the erased records out.
        """
        database = self.database
        with self._changing(erase=bool(erase)):
            bury(database, erase, is_forgotten=forgets)
            self._delete(erase)
            self._put(put)
            database.connection.executemany("UPDATE records SET source = ?, origin = ? WHERE id = ?", moved)
            if location:
                database.set("space", asdict(replace(self.space, location=location)))

    @contextmanager
    def _changing(self, *, erase: bool) -> Iterator[None]:
        """Run the block as one transaction, then tidy the shards and the index.

        With `erase`, whatever the block deleted is removed from every file.
        """
        database = self.database
        with database.transaction(write=True):
            self._has_deleted = False
            yield
            unused_share = 0 if erase else _UNUSED_SHARE_KEPT if self._has_deleted else None
            shards.rewrite_shards(database, shards.wasteful_shards(database, unused_share))
            if erase:
                database.set("erasing", True)
        if erase:
            self._finish_erasing()
        shards.remove_unlisted_files(database)
        renew_index(database)

    def become(self, rebuilt: "CollectionWriter") -> None:
        """Take over the contents of the collection that was built in this one's `REBUILD` folder."""
        (self.path / shards.SHARDS).mkdir(exist_ok=True)
        for name in rebuilt.database.column("SELECT name FROM shards"):
            shutil.copyfile(
                shards.shard_path(rebuilt.path, name), partial := self.path / shards.SHARDS / f".{name}.tmp"
            )
            partial.replace(shards.shard_path(self.path, name))
        rebuilt.database.set("generation", self.database.generation + 1)
        rebuilt.database.set("id", self.database.setting("id", str))
        rebuilt.database.set("erasing", True)  # so the old contents are wiped like erased records
        with sqlite_errors(self.path):
            rebuilt.database.connection.backup(self.database.connection)
        rebuilt.close()
        self.space = rebuilt.space
        self.database.set("space", asdict(self.space))  # the encoder's folder is now reached from another one
        self._finish_erasing()
        renew_index(self.database)

    def _put(self, records: Iterable[tuple[Record, Sequence[Chunk]]]) -> None:
        execute = self.database.connection.execute
        last_chunk = self.database.value("SELECT coalesce(max(key), 0) FROM chunks")
        key, chunk_key = self.database.value("SELECT coalesce(max(key), 0) FROM records"), last_chunk
        for record, chunks in records:
            if execute("SELECT 1 FROM records WHERE id = ?", (record.id,)).fetchone():
                self._delete([record.id])
            key += 1
            values = (record.id, record.hash, record.title, record.scope, json.dumps(record.metadata))
            execute("INSERT INTO records VALUES (?, ?, ?, ?, ?, ?, ?, ?)", (key, *values, record.source, record.origin))
            for name, value in _filterable(record):
                execute("INSERT INTO fields VALUES (?, ?, ?)", (key, name, value))
            for chunk in chunks:
                chunk_key += 1
                indexed = spaced(f"{record.title} {chunk.text}")
                execute(
                    "INSERT INTO chunks VALUES (?, ?, (SELECT key FROM vectors WHERE hash = ?), ?, ?, ?, ?)",
                    (chunk_key, key, chunk.hash, chunk.tokens, chunk.place, chunk.text, indexed),
                )
        execute("INSERT INTO words (rowid, text) SELECT key, text FROM searchable WHERE key > ?", (last_chunk,))

    def _delete(self, ids: Sequence[str]) -> None:
        self._has_deleted |= bool(ids)
        keys, listed = f"(SELECT key FROM records WHERE id {LISTED})", json.dumps(ids)
        for sql in (
            f"INSERT INTO words (words, rowid, text) SELECT 'delete', key, text FROM searchable WHERE record IN {keys}",
            f"DELETE FROM chunks WHERE record IN {keys}",
            f"DELETE FROM fields WHERE record IN {keys}",
            f"DELETE FROM records WHERE id {LISTED}",
        ):
            self.database.run(sql, listed)

    def _finish_erasing(self) -> None:
        """Remove every remaining copy of the erased records. If this is cut short, the next writer does it again."""
        (self.path / INDEX).unlink(missing_ok=True)
        shards.remove_unlisted_files(self.database)
        for folder in (self.path / REBUILD, self.cache.folder):
            if folder.exists():
                shutil.rmtree(folder)
        self.database.rewrite()
        self.database.run("DELETE FROM settings WHERE name = 'erasing'")


def _filterable(record: Record) -> list[tuple[str, str]]:
    return [*filterable(record.metadata), *filterable({"title": record.title or None})]


def forget(path: Path, ids: Sequence[str] = (), scope: str | None = None) -> list[str]:
    """Erase the records with these ids, or all of a scope, from every file of the store. Returns their ids.

    Given both, the ids must be in that scope. If anything is not found, nothing is erased.
    """
    if not ids and not scope:
        raise InputError("give the ids to forget, or --scope NAME")
    with Collection(path) as collection:  # this refuses a missing store before the lock would create its folder
        if refusal := artifact_kind(collection.database.kind).forget_refusal:
            raise InputError(f"{path} {refusal}")
    with write_lock(path), CollectionWriter(path) as writer:
        if ids:
            found = {id: writer.record(id) for id in ids}
            if absent := [id for id, record in found.items() if record is None or scope not in (None, record.scope)]:
                where = f"the scope {scope!r} of {path}" if scope is not None else path
                raise InputError(f"{where} has no record {', '.join(map(repr, absent[:10]))}; nothing was removed")
            erased = list(found)
        elif not (erased := writer.database.column("SELECT id FROM records WHERE scope = ? ORDER BY id", scope)):
            raise InputError(f"{path} has no record in the scope {scope!r}; nothing was removed")
        writer.commit(erase=erased, forgets=True)
    return erased
