"""The SQLite file of a guideline store, and the drafts in which it is changed."""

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
from agentmem_stores.guidelines.schema import VERSIONS

T = TypeVar("T")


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
        for number, statements in enumerate(VERSIONS[version:], version + 1):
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
