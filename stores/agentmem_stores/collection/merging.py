"""Joining document stores. Vectors are copied, so no encoder loads, and the order of the stores does not matter."""

import heapq
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from itertools import groupby, repeat
from pathlib import Path
from typing import Any

import numpy as np

from agentmem_stores.artifact_kinds import DOCUMENT_STORE
from agentmem_stores.collection.checking import require_shards
from agentmem_stores.collection.database import DATABASE, UNUSED
from agentmem_stores.collection.reading import Collection
from agentmem_stores.collection.records import Record
from agentmem_stores.collection.shards import read_shard
from agentmem_stores.collection.writing import CollectionWriter, require_vacant, write_lock
from agentmem_stores.errors import ArtifactError, InputError
from agentmem_stores.skill_library import READER


@dataclass(frozen=True)
class MergeCounts:
    """How many documents a merge adds, updates, leaves unchanged and removes."""

    added: int
    updated: int
    unchanged: int
    removed: int

    @property
    def is_change(self) -> bool:
        return bool(self.added or self.updated or self.removed)


@dataclass
class _Changes:
    added: list[tuple[str, Collection]] = field(default_factory=list)
    updated: list[tuple[str, Collection]] = field(default_factory=list)
    removed: list[str] = field(default_factory=list)
    unchanged: int = 0

    def counted(self) -> MergeCounts:
        return MergeCounts(len(self.added), len(self.updated), self.unchanged, len(self.removed))


def merge_documents(
    paths: Sequence[Path],
    out: Path,
    *,
    prune: bool = False,
    force: bool = False,
    dry_run: bool = False,
    on_wait: Callable[[], None] = lambda: None,
) -> MergeCounts:
    """Bring `out` up to date with the documents of all `paths`, all at once or not at all."""
    if out.resolve() in map(Path.resolve, paths):
        raise InputError(f"{out} is the output, so it cannot be an input too")
    with ExitStack() as stack:
        inputs = [stack.enter_context(Collection(path, DOCUMENT_STORE)) for path in paths]
        for store in inputs:
            stack.enter_context(store.reading())
            require_shards(store)
            _require_alike(inputs[0], store)
        planned = _compare(inputs, out, prune, force or dry_run).counted()
        if dry_run or (not planned.is_change and (out / DATABASE).exists()):
            return planned
        stack.enter_context(write_lock(out, on_wait))
        changes = _compare(inputs, out, prune, force)  # another writer may have come first
        # Two stores' vectors of one text may differ in their last bits. Sorting picks the same store in any order.
        inputs.sort(key=Collection.content_hash)
        settings = {"chunk_tokens": inputs[0].database.setting("chunk_tokens", int)}
        is_new = not (out / DATABASE).exists()
        with (
            CollectionWriter.create(out, DOCUMENT_STORE, inputs[0].space, settings) if is_new else CollectionWriter(out)
        ) as writer:
            for store in inputs:
                _copy_vectors(store, writer)
            chosen = changes.added + changes.updated
            writer.commit(((_seen_from(out, store, id), store.chunks(id)) for id, store in chosen), changes.removed)
        return changes.counted()


def _require_alike(first: Collection, other: Collection) -> None:
    def recipe(store: Collection) -> dict[str, Any]:
        space = store.space
        return {
            "--encoder": replace(space.encoder, name=first.space.encoder.name),
            "--query-prompt": space.query_prompt,
            "--document-prompt": space.document_prompt,
            "--chunk-tokens": store.database.setting("chunk_tokens", int),
        }

    if differing := [flag for flag, value in recipe(first).items() if recipe(other)[flag] != value]:
        raise ArtifactError(
            f"{first.path} and {other.path} differ in {' and '.join(differing)}; "
            "bring one into line with `agentmem encode-docs --force`"
        )


def _compare(inputs: Sequence[Collection], out: Path, prune: bool, force: bool) -> _Changes:
    if not (out / DATABASE).exists():
        if (out / READER).exists():
            raise InputError(f"--out {out} is a skill library; choose another folder")
        require_vacant(out)
        return _Changes(added=[(record.id, store) for record, store in _union(inputs)])
    changes, seen = _Changes(), set()
    with Collection(out, DOCUMENT_STORE) as target, target.reading():
        require_shards(target)
        _require_alike(inputs[0], target)
        for record, store in _union(inputs):
            seen.add(record.id)
            if not (stored := target.record(record.id)):
                changes.added.append((record.id, store))
            elif stored.scope != record.scope:
                raise InputError(
                    f"the id {record.id!r} has the scope {stored.scope!r} in {out}, but {record.scope!r} in "
                    f"{store.path}; give it another id, or forget the stored one"
                )
            elif (stored.hash, stored.source) != (record.hash, record.source):
                changes.updated.append((record.id, store))
            else:
                changes.unchanged += 1
        changes.removed = [record.id for record in target.records() if record.id not in seen] if prune else []
        if 2 * len(changes.removed) > target.count() and not force:
            counts = f"{len(changes.removed)} of {target.count()} documents"
            raise InputError(f"--prune would remove {counts}, as a missing input would; add --force if that is meant")
    return changes


def _union(inputs: Sequence[Collection]) -> Iterator[tuple[Record, Collection]]:
    """Yield each id's record once, with its store.

    No store outranks another, so two different documents under one id are refused.
    """
    everything = heapq.merge(*(zip(store.records(), repeat(store)) for store in inputs), key=lambda pair: pair[0].id)
    for id, group in groupby(everything, key=lambda pair: pair[0].id):
        (record, store), *copies = sorted(group, key=lambda pair: (pair[0].source, str(pair[1].path)))
        for copy, holder in copies:
            if copy.hash != record.hash:
                raise InputError(
                    f"{store.path} and {holder.path} have different documents with the id {id!r}; "
                    "give one another id, or forget it"
                )
        yield record, store


def _copy_vectors(store: Collection, target: CollectionWriter) -> None:
    for name in store.database.column("SELECT name FROM shards ORDER BY rowid"):
        hashes = dict(store.database.run(f"SELECT key, hash FROM vectors WHERE shard = ? AND NOT {UNUSED}", name))
        known = target.known_vectors(list(hashes.values()))
        if wanted := [key for key, hash in hashes.items() if hash not in known]:
            keys, vectors = read_shard(store.path, name)
            rows = np.isin(keys, wanted)
            target.add_vectors([hashes[key] for key in keys[rows].tolist()], vectors[rows])


def _seen_from(out: Path, store: Collection, id: str) -> Record:
    """Return the record with its `origin`, which is relative to its store, made relative to `out`."""
    record = store.record(id)
    assert record
    origin = record.origin and Path(os.path.relpath(store.path.resolve() / record.origin, out.resolve())).as_posix()
    return replace(record, origin=origin)
