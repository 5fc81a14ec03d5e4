"""The SQLite file of a guideline store, and the private drafts in which it is changed."""

import json
import sqlite3
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Self, TypeVar

from agentmem_stores.artifact import FORMATS
from agentmem_stores.atomic import require_writable, write_file
from agentmem_stores.collection.database import DATABASE, Database, damaged, sqlite_errors, store_kind
from agentmem_stores.collection.writing import write_lock
from agentmem_stores.errors import ArtifactError, InputError
from agentmem_stores.guidelines import INDEX, KIND

T = TypeVar("T")

# `guidelines` is derived from the other tables. A finding or a vote with no episode was given by a person.
_SCHEMA = """
CREATE TABLE settings (name TEXT PRIMARY KEY, value TEXT NOT NULL);
CREATE TABLE episodes (
    id TEXT PRIMARY KEY, task TEXT NOT NULL, outcome TEXT NOT NULL, is_mined INTEGER NOT NULL, recipe TEXT NOT NULL,
    redaction TEXT NOT NULL, copy TEXT NOT NULL, instructions TEXT NOT NULL, identity TEXT NOT NULL, body TEXT NOT NULL
);
CREATE TABLE places (
    episode TEXT NOT NULL, origin TEXT NOT NULL, name TEXT NOT NULL, line INTEGER NOT NULL,
    PRIMARY KEY (episode, origin)
);
CREATE TABLE instructions (hash TEXT PRIMARY KEY, text TEXT NOT NULL);
CREATE TABLE findings (episode TEXT NOT NULL, key TEXT NOT NULL, body TEXT NOT NULL, PRIMARY KEY (episode, key));
CREATE TABLE deltas (
    number INTEGER PRIMARY KEY, episode TEXT NOT NULL, op TEXT NOT NULL, key TEXT NOT NULL, other TEXT NOT NULL,
    UNIQUE (episode, op, key, other)
);
CREATE TABLE links (one TEXT NOT NULL, other TEXT NOT NULL, PRIMARY KEY (one, other));
CREATE TABLE votes (
    key TEXT NOT NULL, voter TEXT NOT NULL, helpful INTEGER NOT NULL, harmful INTEGER NOT NULL, PRIMARY KEY (key, voter)
);
CREATE TABLE held (key TEXT PRIMARY KEY);
CREATE TABLE held_out (hash TEXT PRIMARY KEY);
CREATE TABLE guidelines (id TEXT PRIMARY KEY, body TEXT NOT NULL);
CREATE INDEX episodes_by_task ON episodes (task, id);
"""


class GuidelineStore(Database):
    """Close it, or use it in a `with` block."""

    def __init__(self, folder: Path) -> None:
        if not (folder / DATABASE).is_file():
            raise InputError(f"{folder} is not a guideline store; make one with `agentmem extract-guidelines`")
        super().__init__(folder)
        if self.kind != KIND:
            self.connection.close()
            raise ArtifactError(f"{folder} is a {self.kind}, not a {KIND}")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.connection.close()

    def option(self, name: str) -> Any:
        """A setting that may be absent."""
        is_set = self.value("SELECT 1 FROM settings WHERE name = ?", name)
        return self.setting(name, object) if is_set else None

    @contextmanager
    def decoding(self) -> Iterator[None]:
        """Around the reading of JSON cells, which SQLite does not check."""
        try:
            yield
        except (ValueError, KeyError, TypeError) as error:
            raise damaged(self.folder, "a record cannot be read") from error


class Draft(GuidelineStore):
    """A copy in SQLite's own temporary file, which no kill can leave behind. `base` is the generation copied."""

    def __init__(self, folder: Path) -> None:
        self.folder, self.kind, self.base = folder, KIND, None
        self.connection = sqlite3.connect("", isolation_level=None)
        self.on_erasure: list[Callable[[], None]] = []
        if (folder / DATABASE).exists():
            with GuidelineStore(folder) as store, sqlite_errors(folder):
                store.connection.backup(self.connection)
            self.base = self.generation
        elif folder.is_file() or (folder / INDEX).exists():
            raise InputError(f"--out {folder} is not a guideline store, and its name is taken; choose another folder")
        else:
            self.connection.executescript(_SCHEMA)
            for name, value in {"kind": KIND, "format": FORMATS[KIND], "generation": 0}.items():
                self.set(name, value)
        self.run("PRAGMA secure_delete = ON")
        self.run("BEGIN")
        self._unchanged = self.connection.total_changes if self.base is not None else -1

    @property
    def is_changed(self) -> bool:
        return self.connection.total_changes != self._unchanged

    def discard(self) -> None:
        """Count what was done so far as no change."""
        self._unchanged = self.connection.total_changes

    def keep(self, name: str, value: object) -> None:
        """Like `set`, but the same value is no change."""
        if json.loads(json.dumps(value)) != self.option(name):
            self.set(name, value)

    def publish(self) -> bool:
        """Replace the store in one transaction, under `write_lock`. False if another writer got there first."""
        if _generation(self.folder) != self.base:
            return False
        self.set("generation", self.generation + 1)
        self.run("COMMIT")
        for erase in self.on_erasure:  # first, so that a kill cannot leave copies of what the store has forgotten
            erase()
        if self.on_erasure:
            self.run("VACUUM")
        if self.base is None:
            write_file(self.folder / DATABASE, self.connection.serialize())
        else:
            with GuidelineStore(self.folder) as store, sqlite_errors(self.folder):
                self.connection.backup(store.connection)
        return True


def change(folder: Path, work: Callable[[Draft], T]) -> T:
    """Apply `work` whole or not at all. It holds no lock, unless another writer forces it to start again."""
    require_writable(folder)
    with Draft(folder) as draft:
        result = work(draft)
        if not draft.is_changed:
            return result
        with write_lock(folder):
            if not draft.publish():
                with Draft(folder) as second:
                    result = work(second)
                    second.publish()
    return result


def is_guideline_store(folder: Path) -> bool:
    return store_kind(folder) == KIND


def _generation(folder: Path) -> int | None:
    if not (folder / DATABASE).exists():
        return None
    with GuidelineStore(folder) as store:
        return store.generation
