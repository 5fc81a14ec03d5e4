"""The SQLite file of a collection: its schema, its settings and its transactions."""

import errno
import json
import os
import sqlite3
import uuid
from collections.abc import Callable, Iterator, Mapping
from contextlib import closing, contextmanager, suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

from agentmem_stores.artifact import FORMATS
from agentmem_stores.atomic import file_state, write_file
from agentmem_stores.collection.records import Space, in_range
from agentmem_stores.errors import ArtifactError, TooNewError
from agentmem_stores.identity import ModelIdentity
from agentmem_stores.locations import found_location, stored_location

DATABASE = "store.sqlite"
STAND_IN = ".stand-in.sqlite"
"""While an erasure rewrites the database, readers find the same contents in this file."""
TOKENIZER = "porter unicode61 remove_diacritics 2"
"""How every full-text table splits and stems words."""
_BUSY_SECONDS = 600
_UNSPILLED_PAGES = 50_000

# `vectors` never reuses a key, so an index that lags behind can catch up.
_SCHEMA = f"""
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
    text, content=searchable, content_rowid=key, tokenize='{TOKENIZER}'
);
"""
UNUSED = "NOT EXISTS (SELECT 1 FROM chunks WHERE chunks.vector = vectors.key)"
"""This SQL is true of a vector whose text was replaced or removed, or whose build has not finished."""


def create_database(folder: Path, kind: str, space: Space, settings: Mapping[str, Any], tables: str = "") -> None:
    """Write an empty collection in one step. `tables` is SQL that creates any further tables of this kind."""
    standard = {"kind": kind, "format": FORMATS[kind], "id": uuid.uuid4().hex, "generation": 0, "space": asdict(space)}
    with closing(sqlite3.connect(":memory:")) as connection:
        connection.executescript(_SCHEMA + tables)
        rows = [
            (name, json.dumps(_located(value, folder, stored_location)))
            for name, value in {**settings, **standard}.items()
        ]
        connection.executemany("INSERT INTO settings VALUES (?, ?)", rows)
        connection.commit()
        write_file(folder / DATABASE, connection.serialize())


class Database:
    """A connection to a store. It uses a rollback journal, because a WAL database will not open when read-only.

    Between transactions, `connection` may move to a copy that stands in for the file, and back.
    """

    _copied_state: object = None
    _upgrade_copy: Callable[["Database"], object] | None = None

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        # Even a reader needs to write if it can: it rolls back the journal of a writer that was killed.
        mode = "rw" if os.access(folder, os.W_OK) and os.access(folder / DATABASE, os.W_OK) else "ro"
        with sqlite_errors(folder):
            self.connection = self._own = _connect(folder / DATABASE, mode)
        try:
            self.kind: str = self.setting("kind", str)
            if (version := self.setting("format", int)) > FORMATS.get(self.kind, 0):
                raise TooNewError(f"{folder} is {self.kind} format {version}, which is too new; upgrade agentmem")
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        self.connection.close()
        self._own.close()

    def read_as_upgraded(self, upgrade: Callable[["Database"], object]) -> None:
        """While the file has an earlier format, read a private copy on which `upgrade` has run."""
        self._upgrade_copy = upgrade

    def run(self, sql: str, *parameters: object) -> list[Any]:
        """Run one statement and return all its rows."""
        with sqlite_errors(self.folder):
            return self._current().execute(sql, parameters).fetchall()

    def each(self, sql: str, *parameters: object) -> Iterator[Any]:
        with sqlite_errors(self.folder):
            yield from self._current().execute(sql, parameters)

    def _current(self) -> sqlite3.Connection:
        if self.connection.in_transaction:
            return self.connection
        state = file_state(self.folder / (DATABASE if self._upgrade_copy else STAND_IN))
        if state != self._copied_state:
            self.connection, self._copied_state = self._own, None
            if self._upgrade_copy:
                self._copy_and_upgrade(self._upgrade_copy, state)
            elif state:
                with suppress(sqlite3.OperationalError):  # the erasure has just ended
                    self.connection, self._copied_state = _connect(self.folder / STAND_IN, "ro"), state
        return self.connection

    def _copy_and_upgrade(self, upgrade: Callable[["Database"], object], state: object) -> None:
        (version,) = self._own.execute("SELECT value FROM settings WHERE name = 'format'").fetchone()
        if version == str(FORMATS[self.kind]):  # a writer has upgraded the file
            self._upgrade_copy = None
            return
        # SQLite's temporary file has no name, so even a killed process leaves no copy behind.
        self._own.backup(copy := _connect(None, "rw"))
        self.connection = copy
        try:
            copy.execute("BEGIN")
            upgrade(self)
            copy.execute("COMMIT")
        except BaseException:
            self.connection = self._own
            raise
        self._copied_state = state

    def rewrite(self) -> None:
        """Write the file anew, so that no trace of a deleted row stays in it. The caller holds the store's lock.

        The work is done on a copy, which serves the readers while it is copied back.
        """
        draft = self.folder / f".{uuid.uuid4().hex}.tmp"
        try:
            draft.touch((self.folder / DATABASE).stat().st_mode & 0o777)
            with sqlite_errors(self.folder):
                with closing(_connect(draft, "rw")) as copy:
                    copy.execute("PRAGMA journal_mode = OFF")
                    self._own.backup(copy)
                    _compact(copy)
                draft.replace(self.folder / STAND_IN)
                with closing(_connect(self.folder / STAND_IN, "ro")) as copy:
                    copy.backup(self._own)
        finally:
            draft.unlink(missing_ok=True)
            self.remove_stand_in()

    def remove_stand_in(self) -> None:
        """Send readers back to the file, once those that are in the middle of a read have ended it."""
        if (path := self.folder / STAND_IN).exists():
            with sqlite_errors(self.folder), closing(_connect(path, "rw")) as stand_in:
                stand_in.execute("BEGIN EXCLUSIVE")
                path.unlink()

    def column(self, sql: str, *parameters: object) -> list[Any]:
        return [row[0] for row in self.run(sql, *parameters)]

    def value(self, sql: str, *parameters: object) -> Any:
        return next(iter(self.column(sql, *parameters)), None)

    def setting(self, name: str, kind: type) -> Any:
        try:
            if isinstance(value := json.loads(self.value("SELECT value FROM settings WHERE name = ?", name)), kind):
                return _located(value, self.folder, found_location)
        except (TypeError, ValueError):
            pass
        raise damaged(self.folder, f"it has no valid {name}")

    def set(self, name: str, value: object) -> None:
        stored = _located(value, self.folder, stored_location)
        self.run("INSERT OR REPLACE INTO settings VALUES (?, ?)", name, json.dumps(stored))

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
        if write:  # a writer shuts readers out from the moment that its changes spill into the file
            self.run(f"PRAGMA cache_spill = {_UNSPILLED_PAGES}")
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


def _located(setting: Any, folder: Path, convert: Callable[[str, Path, str], str]) -> Any:
    """Convert the `location` in a setting that names a model. The file has it relative to the store's folder."""
    if not isinstance(setting, dict) or not isinstance(location := setting.get("location"), str):
        return setting
    identity = encoder if isinstance(encoder := setting.get("encoder"), dict) else setting
    return setting | {"location": convert(location, folder, str(identity.get("fingerprint", "")))}


def _connect(path: Path | None, mode: str) -> sqlite3.Connection:
    uri = f"{path.absolute().as_uri()}?mode={mode}" if path else ""
    connection = sqlite3.connect(uri, _BUSY_SECONDS, isolation_level=None, uri=True, check_same_thread=False)
    connection.create_function("in_range", 3, in_range, deterministic=True)
    connection.execute("PRAGMA secure_delete = ON")
    return connection


def _compact(connection: sqlite3.Connection) -> None:
    # Deleting from FTS5 only adds a marker, and leaves the words on disk.
    for (name,) in connection.execute("SELECT name FROM sqlite_master WHERE sql LIKE '% USING fts5%'").fetchall():
        table = '"{}"'.format(name.replace('"', '""'))
        connection.execute(f"INSERT INTO {table} ({table}) VALUES ('rebuild')")
    connection.execute("VACUUM")  # secure_delete misses copies that moving rows between pages left behind


def store_kind(folder: Path) -> str | None:
    """Return the kind of the store in this folder, or None if there is no store."""
    if not (folder / DATABASE).is_file():
        return None
    with closing(database := Database(folder)):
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
