"""Writes that happen whole or not at all: one file, or several files of one folder."""

import json
import os
import shutil
import uuid
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from filelock import FileLock

from agentmem_stores.errors import ArtifactError, InputError

LOCK = ".lock"
STAGING = ".staging"
COMMIT = ".commit"
_JOURNAL = "journal.json"


def write_file(path: Path, data: bytes) -> None:
    """Replace `path` in one step, so that a reader sees the old bytes or the new."""
    with replacing(path) as file:
        file.write(data)


@contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """Do what `write_file` does, for contents that are written piece by piece."""
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary = path.with_name(f".{uuid.uuid4().hex}.tmp")
    try:
        with temporary.open("w+b") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        temporary.replace(path)
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from error
    finally:
        temporary.unlink(missing_ok=True)


def file_state(path: Path) -> tuple[int, int, int] | None:
    """Return (inode, mtime, size), which changes when the file is written or replaced, or None if it is missing."""
    with suppress(OSError):
        status = path.stat()
        return status.st_ino, status.st_mtime_ns, status.st_size
    return None


def require_writable(folder: Path) -> None:
    """Refuse, before any work, a folder that cannot be written or made."""
    nearest = next(path for path in (folder, *folder.absolute().parents) if path.exists())
    if not nearest.is_dir():
        raise InputError(f"cannot write to {folder}: {nearest} is a file")
    if not _is_writable(nearest):
        raise InputError(f"cannot write to {folder}: {nearest} is read-only")


def make_private_folder(folder: Path) -> None:
    """Make a folder that only its owner can enter. One that already holds files keeps the access that it was given."""
    folder.mkdir(0o700, parents=True, exist_ok=True)
    if not any(folder.iterdir()):
        close_to_others(folder)


def close_to_others(path: Path) -> None:
    """Take all access away from the group and from other accounts."""
    with suppress(PermissionError):  # a mounted volume may belong to another account
        path.chmod(path.stat().st_mode & ~0o077)


def _is_writable(folder: Path) -> bool:
    return all(os.access(path, os.W_OK) for path in (folder, folder / LOCK) if path.exists())


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Hold the folder's lock, after finishing any commit whose process was killed. A read-only folder needs none."""
    if not _is_writable(folder):
        if (folder / COMMIT / _JOURNAL).exists():
            raise ArtifactError(f"{folder} holds an unfinished write; make it writable and run `agentmem verify` on it")
        yield
        return
    with FileLock(folder / LOCK):
        _apply(folder)
        yield


def commit(folder: Path, files: Mapping[str, bytes], remove: Iterable[str] = ()) -> None:
    """Write and remove several files as one change. The caller holds `locked(folder)`.

    All bytes go to a staging folder first. Renaming that folder is the moment of commitment; what follows is only
    renames, which the next holder of the lock completes if this process dies.
    """
    staging = folder / STAGING
    shutil.rmtree(staging, ignore_errors=True)
    try:
        staging.mkdir()
        for number, data in enumerate(files.values()):
            _write_to_disk(staging / str(number), data)
        journal = {"write": list(files), "remove": [name for name in remove if name not in files]}
        _write_to_disk(staging / _JOURNAL, json.dumps(journal).encode())
        for name in files:
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
        staging.rename(folder / COMMIT)
    except OSError as error:
        for name in files:
            _remove_empty_parents(folder, folder / name)
        raise OSError(error.errno, error.strerror, str(folder)) from error
    finally:
        shutil.rmtree(staging, ignore_errors=True)
    _apply(folder)


def _apply(folder: Path) -> None:
    committed = folder / COMMIT
    if not committed.exists():
        return
    if (committed / _JOURNAL).exists():
        writes, removals = _read_journal(folder)
        for number, target in enumerate(writes):
            if (committed / str(number)).exists():
                target.parent.mkdir(parents=True, exist_ok=True)
                (committed / str(number)).replace(target)
        for target in removals:
            target.unlink(missing_ok=True)
            _remove_empty_parents(folder, target)
    shutil.rmtree(committed)


def _read_journal(folder: Path) -> tuple[list[Path], list[Path]]:
    path = folder / COMMIT / _JOURNAL
    try:
        journal = json.loads(path.read_bytes())
        writes, removals = ([folder / name for name in journal[key]] for key in ("write", "remove"))
    except (ValueError, KeyError, TypeError) as error:
        raise ArtifactError(f"{path} is damaged; remove {path.parent} and rebuild") from error
    # A folder may come from someone else's archive, so its journal is not trusted.
    if not all(target.parent.resolve().is_relative_to(folder.resolve()) for target in writes + removals):
        raise ArtifactError(f"{path} names a file outside {folder}; remove {path.parent} and rebuild")
    return writes, removals


def _remove_empty_parents(folder: Path, path: Path) -> None:
    with suppress(OSError):
        for parent in path.relative_to(folder).parents[:-1]:
            (folder / parent).rmdir()


def _write_to_disk(path: Path, data: bytes) -> None:
    with path.open("wb") as file:
        file.write(data)
        file.flush()
        os.fsync(file.fileno())
