"""The SQLite file of a guideline store: its tables, and the drafts in which it is changed."""

import json
import sqlite3
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Self, TypeVar

from agentmem_stores.atomic import make_private_folder, replacing, require_writable
from agentmem_stores.collection.database import DATABASE, Database, damaged, sqlite_errors, store_kind
from agentmem_stores.collection.writing import write_lock
from agentmem_stores.errors import ArtifactError, InputError
from agentmem_stores.guidelines import INDEX, KIND

T = TypeVar("T")

# The `guidelines` table is derived from the others. A finding or a vote with no episode was given by a person.
_FIRST = """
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
CREATE INDEX episodes_by_task ON episodes (task, id)
"""
# An episode's first state and its tip. SQLite uses their indexes only if a query has these exact expressions.
OPENING = "json_extract(identity, '$.states[0]')"
TIP = "json_extract(identity, '$.tip')"

# The miners' results are stored, so that a new episode can be mined without reading the others. `mined_topics` says
# which sightings support a mined finding, and `changed` lists the episodes that are yet to be mined.
# Nothing reads `read_earlier`, but it is part of the format.
_SECOND = f"""
CREATE TABLE sightings (
    topic TEXT NOT NULL, task TEXT NOT NULL, episode TEXT NOT NULL, step INTEGER NOT NULL, quote TEXT NOT NULL
);
CREATE TABLE traits (topic TEXT NOT NULL, kind TEXT NOT NULL, value TEXT NOT NULL, episode TEXT NOT NULL);
CREATE TABLE mined (key TEXT PRIMARY KEY, has_stances INTEGER NOT NULL, body TEXT NOT NULL);
CREATE TABLE mined_topics (topic TEXT PRIMARY KEY, key TEXT NOT NULL, place INTEGER NOT NULL);
CREATE TABLE uncounted (episode TEXT PRIMARY KEY);
CREATE TABLE read_earlier (episode TEXT PRIMARY KEY);
CREATE TABLE changed (episode TEXT NOT NULL);
CREATE INDEX sightings_by_topic ON sightings (topic, task, episode);
CREATE INDEX sightings_by_task ON sightings (task, topic);
CREATE INDEX sightings_by_episode ON sightings (episode);
CREATE INDEX traits_by_topic ON traits (topic, kind, value);
CREATE INDEX traits_by_value ON traits (kind, value, topic);
CREATE INDEX traits_by_episode ON traits (episode);
CREATE INDEX places_by_line ON places (origin, line);
CREATE INDEX mined_by_stances ON mined (has_stances);
CREATE INDEX mined_topics_by_key ON mined_topics (key);
CREATE INDEX episodes_by_outcome ON episodes (task, outcome);
CREATE INDEX episodes_by_recipe ON episodes (recipe);
CREATE INDEX episodes_by_redaction ON episodes (redaction, id);
CREATE INDEX episodes_by_opening ON episodes ({OPENING});
CREATE INDEX episodes_by_tip ON episodes ({TIP})
"""
# Two entries of the `changed` table that are not the id of an episode.
EVERY_EPISODE = "*"  # all episodes must be mined again
WRITTEN = ""  # the findings that a model or a person wrote must be grouped or cited again

_EFFECTS = [
    ("INSERT ON episodes", "NEW.id"),
    ("UPDATE OF outcome, is_mined, body, instructions ON episodes", "NEW.id"),
    ("DELETE ON episodes", f"'{EVERY_EPISODE}'"),
    ("INSERT ON held_out", f"'{EVERY_EPISODE}'"),
    ("UPDATE OF outcome, body ON episodes", f"'{WRITTEN}'"),
    ("UPDATE ON places", f"'{WRITTEN}'"),
    ("INSERT ON places WHEN (SELECT count(*) FROM places WHERE episode = NEW.episode) > 1", f"'{WRITTEN}'"),
    *(
        (f"{event} ON {table}", f"'{WRITTEN}'")
        for table in ("findings", "deltas", "links", "uncounted")
        for event in ("INSERT", "DELETE")
    ),
]
_TRIGGERS = [
    f"CREATE TRIGGER changes_{number} AFTER {event} BEGIN INSERT INTO changed VALUES ({entry}); END"
    for number, (event, entry) in enumerate(_EFFECTS)
]
# From format 3 on, findings and guidelines also have `trouble`, which is 1 where the field is missing.
_THIRD = ["CREATE TABLE repos (episode TEXT NOT NULL, name TEXT NOT NULL, PRIMARY KEY (episode, name))"]
_UPGRADES = [_FIRST.split(";"), [*_SECOND.split(";"), *_TRIGGERS], _THIRD]
"""`_UPGRADES[n]` has the statements that take a store from format n to the next."""


class GuidelineStore(Database):
    """An open guideline store. Close its connection, or use it in a `with` block."""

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
        """Return a setting, or None if it is not set."""
        is_set = self.value("SELECT 1 FROM settings WHERE name = ?", name)
        return self.setting(name, object) if is_set else None

    @contextmanager
    def decoding(self) -> Iterator[None]:
        """Report an error in decoding JSON cells as damage to the store, since SQLite does not check them."""
        try:
            yield
        except (ValueError, KeyError, TypeError) as error:
            raise damaged(self.folder, "a record cannot be read") from error


class Draft(GuidelineStore):
    """A working copy of a store, in a temporary file of SQLite's that even a killed process cannot leave behind.

    `base` is the generation that was copied, or None for a new store.
    """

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
            self._upgrade(0)
            self.set("kind", KIND)
            self.set("generation", 0)
        self.run("PRAGMA secure_delete = ON")
        self._begin("BEGIN")

    def _begin(self, statement: str) -> None:
        self.run(statement)
        self._upgrade(self.setting("format", int))
        self._unchanged = self.connection.total_changes if self.base is not None else -1

    def _upgrade(self, version: int) -> None:
        for number, statements in enumerate(_UPGRADES[version:], version + 1):
            for statement in statements:
                self.run(statement)
            self.set("format", number)

    @property
    def is_changed(self) -> bool:
        return self.connection.total_changes != self._unchanged

    def keep(self, name: str, value: object) -> None:
        """Change a setting like `set`, but leave the draft unchanged if the value is the same."""
        if json.loads(json.dumps(value)) != self.option(name):
            self.set(name, value)

    def publish(self) -> bool:
        """Replace the store with this draft in one transaction. The caller must hold `write_lock`.

        Returns False if another writer has changed the store since it was copied.
        """
        if _generation(self.folder) != self.base:
            return False
        self._commit()
        if self.base is None:
            with replacing(self.folder / DATABASE) as file:
                if self.folder.stat().st_mode & 0o077:  # the folder held other files, so it was left open
                    Path(file.name).chmod(0o600)
                file.write(self.connection.serialize())
        else:
            with GuidelineStore(self.folder) as store, sqlite_errors(self.folder):
                self.connection.backup(store.connection)
        return True

    def _commit(self) -> None:
        self.set("generation", self.generation + 1)
        # Copies are erased before the commit, so that a killed process cannot leave what the store has forgotten.
        for erase in self.on_erasure:
            erase()
        self.run("COMMIT")
        if self.on_erasure:
            self.run("VACUUM")


class _InPlace(Draft):
    """A draft that is a transaction on the store itself, and not a copy."""

    def __init__(self, folder: Path) -> None:
        GuidelineStore.__init__(self, folder)
        self.base, self.on_erasure = self.generation, []
        self._begin("BEGIN IMMEDIATE")

    def publish(self) -> bool:
        self._commit()
        return True


def change_briefly(folder: Path, work: Callable[[Draft], T]) -> T:
    """Like `change`, for work that calls no model. It skips the copy, so other writers wait until it ends."""
    if not (folder / DATABASE).exists():
        return change(folder, work)
    require_writable(folder)
    with write_lock(folder), _InPlace(folder) as draft:
        result = work(draft)
        if draft.is_changed:
            draft.publish()
    return result


def open_or_empty(folder: Path) -> GuidelineStore:
    """Open a store for reading, or an empty stand-in if a build has yet to create it."""
    return GuidelineStore(folder) if (folder / DATABASE).exists() else Draft(folder)


def change(folder: Path, work: Callable[[Draft], T]) -> T:
    """Apply `work` to a draft, and publish all of its changes or none.

    The work holds no lock. If another writer publishes first, the work runs a second time, under the lock.
    """
    require_writable(folder)
    with Draft(folder) as draft:
        result = work(draft)
        if not draft.is_changed:
            return result
        make_private_folder(folder)
        with write_lock(folder):
            if not draft.publish():
                with Draft(folder) as second:
                    result = work(second)
                    second.publish()
    return result


def is_guideline_store(folder: Path) -> bool:
    return store_kind(folder) == KIND


def require_guideline_store(folder: Path) -> None:
    """Raise the error that opening the store would raise, so that a command can fail before it does slow work."""
    GuidelineStore(folder).connection.close()


def compact_json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False, separators=(",", ":"))


def _generation(folder: Path) -> int | None:
    if not (folder / DATABASE).exists():
        return None
    with GuidelineStore(folder) as store:
        return store.generation
