"""The SQLite file of a collection: its schema, its settings and its transactions."""

import errno
import json
import os
import sqlite3
import uuid
from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import Any

from agentmem_stores.artifact import FORMATS
from agentmem_stores.atomic import write_file
from agentmem_stores.collection.ranges import in_range
from agentmem_stores.collection.records import Space
from agentmem_stores.errors import ArtifactError, TooNewError
from agentmem_stores.identity import ModelIdentity

DATABASE = "store.sqlite"
_BUSY_SECONDS = 600

# `vectors` never reuses a key, so an index that lags behind can catch up.
_SCHEMA = """
CREATE TABLE settings (name TEXT PRIMARY KEY, value TEXT NOT NULL);
CREATE TABLE records (
    key INTEGER PRIMARY KEY, id TEXT NOT NULL UNIQUE, hash TEXT NOT NULL, title TEXT NOT NULL, scope TEXT NOT NULL,
    metadata TEXT NOT NULL, source TEXT NOT NULL, origin TEXT NOT NULL
);
CREATE TABLE fields (record INTEGER NOT NULL, name TEXT NOT NULL, value TEXT NOT NULL);
CREATE TABLE chunks (
    key INTEGER PRIMARY KEY, record INTEGER NOT NULL, vector INTEGER NOT NULL, tokens INTEGER NOT NULL,
    place TEXT NOT NULL, text TEXT NOT NULL, spaced TEXT
);
CREATE TABLE vectors (key INTEGER PRIMARY KEY AUTOINCREMENT, hash TEXT NOT NULL UNIQUE, shard TEXT NOT NULL);
CREATE TABLE shards (name TEXT PRIMARY KEY, rows INTEGER NOT NULL, bytes INTEGER NOT NULL);
CREATE INDEX records_by_scope ON records (scope);
CREATE INDEX records_by_origin ON records (origin);
CREATE INDEX fields_by_value ON fields (name, value, record);
CREATE INDEX fields_by_record ON fields (record);
CREATE INDEX chunks_by_record ON chunks (record, vector);
CREATE INDEX chunks_by_vector ON chunks (vector);
CREATE INDEX vectors_by_shard ON vectors (shard);
CREATE VIEW searchable AS
    SELECT chunks.key AS key, record, coalesce(spaced, title || ' ' || text) AS text
    FROM chunks JOIN records ON records.key = record;
CREATE VIRTUAL TABLE words USING fts5(
    text, content=searchable, content_rowid=key, tokenize='porter unicode61 remove_diacritics 2'
);
"""
UNUSED = "NOT EXISTS (SELECT 1 FROM chunks WHERE chunks.vector = vectors.key)"
"""This SQL is true of a vector whose text was replaced or removed, or whose build has not finished."""


def create_database(folder: Path, kind: str, space: Space, settings: Mapping[str, Any], tables: str = "") -> None:
    """Write an empty collection in one step. `tables` is SQL that creates any further tables of this kind."""
    standard = {"kind": kind, "format": FORMATS[kind], "id": uuid.uuid4().hex, "generation": 0, "space": asdict(space)}
    with closing(sqlite3.connect(":memory:")) as connection:
        connection.executescript(_SCHEMA + tables)
        rows = [(name, json.dumps(value)) for name, value in {**settings, **standard}.items()]
        connection.executemany("INSERT INTO settings VALUES (?, ?)", rows)
        connection.commit()
        write_file(folder / DATABASE, connection.serialize())


class Database:
    """A connection to a store. It uses a rollback journal, because a WAL database will not open when read-only."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        # Even a reader needs to write if it can: it rolls back the journal of a writer that was killed.
        mode = "rw" if os.access(folder, os.W_OK) and os.access(folder / DATABASE, os.W_OK) else "ro"
        with sqlite_errors(folder):
            uri = f"{(folder / DATABASE).absolute().as_uri()}?mode={mode}"
            self.connection = sqlite3.connect(
                uri, _BUSY_SECONDS, isolation_level=None, uri=True, check_same_thread=False
            )
        self.connection.create_function("in_range", 3, in_range, deterministic=True)
        try:
            self.run("PRAGMA secure_delete = ON")
            self.kind: str = self.setting("kind", str)
            if (version := self.setting("format", int)) > FORMATS.get(self.kind, 0):
                raise TooNewError(f"{folder} is {self.kind} format {version}, which is too new; upgrade agentmem")
        except BaseException:
            self.connection.close()
            raise

    def run(self, sql: str, *parameters: object) -> list[Any]:
        """Run one statement and return all its rows."""
        with sqlite_errors(self.folder):
            return self.connection.execute(sql, parameters).fetchall()

    def each(self, sql: str, *parameters: object) -> Iterator[Any]:
        with sqlite_errors(self.folder):
            yield from self.connection.execute(sql, parameters)

    def column(self, sql: str, *parameters: object) -> list[Any]:
        return [row[0] for row in self.run(sql, *parameters)]

    def value(self, sql: str, *parameters: object) -> Any:
        return next(iter(self.column(sql, *parameters)), None)

    def setting(self, name: str, kind: type) -> Any:
        try:
            if isinstance(value := json.loads(self.value("SELECT value FROM settings WHERE name = ?", name)), kind):
                return value
        except (TypeError, ValueError):
            pass
        raise damaged(self.folder, f"it has no valid {name}")

    def set(self, name: str, value: object) -> None:
        self.run("INSERT OR REPLACE INTO settings VALUES (?, ?)", name, json.dumps(value))

    @property
    def generation(self) -> int:
        """A counter that rises with every write."""
        return int(self.setting("generation", int))

    @property
    def space(self) -> Space:
        fields = self.setting("space", dict)
        try:
            return Space(**fields | {"encoder": ModelIdentity(**fields["encoder"])})
        except (KeyError, TypeError) as error:
            raise damaged(self.folder, "it does not name its encoder") from error

    @contextmanager
    def transaction(self, *, write: bool = False) -> Iterator[None]:
        """Run the block in one transaction, or in the one that is open already.

        No writer can commit during a read, so every shard that a reader finds listed stays on disk until it ends.
        """
        if self.connection.in_transaction:
            yield
            return
        self.run("BEGIN IMMEDIATE" if write else "BEGIN")
        try:
            generation = self.generation  # the first read takes the lock
            with sqlite_errors(self.folder):
                yield
            if write:
                self.set("generation", generation + 1)
            self.run("COMMIT")
        finally:
            self.connection.rollback()


def store_kind(folder: Path) -> str | None:
    """Return the kind of the store in this folder, or None if there is no store."""
    if not (folder / DATABASE).is_file():
        return None
    with closing((database := Database(folder)).connection):
        return database.kind


@contextmanager
def sqlite_errors(folder: Path) -> Iterator[None]:
    """Turn SQLite's errors into the `OSError` or `ArtifactError` that users get for any other file."""
    try:
        yield
    except sqlite3.DatabaseError as error:
        if type(error) not in (sqlite3.DatabaseError, sqlite3.OperationalError):
            raise
        name = getattr(error, "sqlite_errorname", "")
        if name == "SQLITE_FULL":
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC), str(folder)) from error
        if name.startswith(("SQLITE_IOERR", "SQLITE_BUSY", "SQLITE_READONLY", "SQLITE_CANTOPEN")):
            raise OSError(errno.EIO, str(error), str(folder)) from error
        raise damaged(folder, str(error)) from error


def damaged(folder: Path, reason: str) -> ArtifactError:
    return ArtifactError(
        f"{folder / DATABASE} is damaged ({reason}); restore it, or remove {folder} and build it again"
    )
