import errno
import itertools
import json
import os
import shutil

import pytest

from agentmem_stores import atomic
from agentmem_stores.cache import Cache
from agentmem_stores.errors import ArtifactError

OLD = {"a": b"old a", "sub/gone": b"old"}
NEW = {"a": b"new a", "deep/er/b": b"new b"}


def files(folder):
    with atomic.locked(folder):
        found = (path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file())
        return {name: (folder / name).read_bytes() for name in found if not name.startswith(".")}


@pytest.fixture
def folder(tmp_path):
    (folder := tmp_path / "store").mkdir()
    with atomic.locked(folder):
        atomic.commit(folder, OLD)
    return folder


def test_a_commit_stopped_at_any_point_leaves_the_old_state_or_the_new(folder, tmp_path, monkeypatch):
    copies, numbers = [], itertools.count()

    def copying_first(call):
        def wrapper(*args, **kwargs):
            copies.append(shutil.copytree(folder, tmp_path / f"killed-{next(numbers)}"))
            return call(*args, **kwargs)

        return wrapper

    with monkeypatch.context() as patch, atomic.locked(folder):
        for name in ("fsync", "rename", "replace", "unlink", "rmdir"):
            patch.setattr(os, name, copying_first(getattr(os, name)))
        atomic.commit(folder, NEW, ["sub/gone"])
    states = [files(copy) for copy in copies]
    assert states == [OLD] * states.count(OLD) + [NEW] * states.count(NEW)
    assert states.count(OLD) > 2 < states.count(NEW)


@pytest.mark.parametrize("failing", [0, 1, 2])
def test_a_full_disk_changes_nothing(folder, monkeypatch, contents, failing):
    before, calls = contents(folder), itertools.count()

    def fsync(_):
        if next(calls) == failing:
            raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(os, "fsync", fsync)
    with pytest.raises(OSError, match="No space"), atomic.locked(folder):
        atomic.commit(folder, NEW, ["sub/gone"])
    assert contents(folder) == before


def test_a_journal_cannot_reach_outside_its_folder(folder, tmp_path):
    (tmp_path / "mine").write_text("keep")
    (folder / atomic.COMMIT).mkdir()
    (folder / atomic.COMMIT / "journal.json").write_text(json.dumps({"write": [], "remove": ["../mine"]}))
    with pytest.raises(ArtifactError, match="outside"):
        files(folder)
    assert (tmp_path / "mine").exists()


def test_a_damaged_cache_entry_is_made_again():
    cache = Cache("section")
    assert cache.get_or_make("key", lambda: b"first") == cache.get_or_make("key", lambda: b"second") == b"first"
    (cache.folder / "key").write_bytes((cache.folder / "key").read_bytes()[:-1])
    assert cache.get_or_make("key", lambda: b"third") == b"third"
