"""Joining document stores. Vectors are copied, so no encoder loads, and the order of the stores does not matter."""

import heapq
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from itertools import groupby, repeat
from pathlib import Path
from typing import Any

import numpy as np

from agentmem_stores.artifact_kinds import DOCUMENT_STORE
from agentmem_stores.collection.chats import conversation_ids, holds_chats
from agentmem_stores.collection.checking import require_shards
from agentmem_stores.collection.database import DATABASE, UNUSED
from agentmem_stores.collection.reading import Collection
from agentmem_stores.collection.records import Record
from agentmem_stores.collection.shards import read_shard
from agentmem_stores.collection.tombstones import erased_ids, forgotten_marks, mark_of
from agentmem_stores.collection.writing import CollectionWriter, make_private, require_vacant, write_lock
from agentmem_stores.errors import ArtifactError, InputError
from agentmem_stores.mirroring import Mirror, origin_of, require_most_kept
from agentmem_stores.skill_library import READER

# A merged record has this field, with the store that it came from. No field of a user has a space in its name.
_PART = "merged from"


@dataclass
class MergeChanges:
    """`added` and `updated` have each document's id, and the input to copy it from."""

    added: list[tuple[str, Collection]] = field(default_factory=list)
    updated: list[tuple[str, Collection]] = field(default_factory=list)
    unchanged: int = 0
    removed: list[str] = field(default_factory=list)
    forgotten: list[str] = field(default_factory=list)  # these are in an input, and stay out
    parts: dict[str, str] = field(default_factory=dict)  # each document's input, where the output does not say so yet

    @property
    def is_change(self) -> bool:
        return bool(self.added or self.updated or self.removed)

    def counts(self) -> dict[str, int]:
        added, updated, removed = len(self.added), len(self.updated), len(self.removed)
        return {"added": added, "updated": updated, "unchanged": self.unchanged, "removed": removed}


@contextmanager
def open_parts(paths: Sequence[Path], out: Path) -> Iterator[list[Collection]]:
    """Open the inputs of a merge, check that they agree, and keep each one as it is until the block ends."""
    if out.resolve() in map(Path.resolve, paths):
        raise InputError(f"{out} is the output, so it cannot be an input too")
    with ExitStack() as stack:
        inputs = [stack.enter_context(Collection(path, DOCUMENT_STORE)) for path in paths]
        for store in inputs:
            stack.enter_context(store.reading())
            require_shards(store)
            _require_alike(inputs[0], store)
        yield inputs


@dataclass(frozen=True)
class DocumentMerge:
    """Brings `out` up to date with the documents of all `inputs`, which come from `open_parts`."""

    inputs: Sequence[Collection]
    out: Path
    mirror: Mirror
    prune: bool
    force: bool
    restore: bool

    def compare(self) -> MergeChanges:
        if (self.out / DATABASE).exists():
            with Collection(self.out, DOCUMENT_STORE) as target, target.reading():
                return self._compare_with(target)
        if (self.out / READER).exists():
            raise InputError(f"--out {self.out} is a skill library; choose another folder")
        require_vacant(self.out)
        added, origins = [(record.id, store) for record, store in _union(self.inputs)], self._origins()
        return MergeChanges(added, parts={id: origins[store] for id, store in added})

    def write(self, planned: MergeChanges, on_wait: Callable[[], None]) -> MergeChanges:
        """Make the changes all at once or not at all, and return those that were made."""
        has_work = planned.is_change or (planned.parts and os.access(self.out, os.W_OK))
        if not has_work and (self.out / DATABASE).exists():
            return planned
        with write_lock(self.out, on_wait):
            changes = self.compare()  # another writer may have come first
            _write(self.inputs, self.out, changes)
        return changes

    def _origins(self) -> dict[Collection, str]:
        return {store: origin_of(store.path, self.out) for store in self.inputs}

    def _compare_with(self, target: Collection) -> MergeChanges:
        require_shards(target)
        _require_alike(self.inputs[0], target)
        changes, seen, origins = MergeChanges(), set[str](), self._origins()
        forgotten = set() if self.restore else forgotten_marks(target.database)
        sql = "SELECT id, value FROM fields JOIN records ON key = record WHERE name = ?"
        parts: dict[str, str] = dict(target.database.run(sql, _PART))
        for record, store in _union(self.inputs):
            seen.add(record.id)
            stored = target.record(record.id)
            if not (stored and stored.hash == record.hash) and mark_of(record.id, record.hash) in forgotten:
                changes.forgotten.append(record.id)
                continue
            if stored and stored.scope != record.scope:
                raise InputError(
                    f"the id {record.id!r} has the scope {stored.scope!r} in {self.out}, but {record.scope!r} in "
                    f"{store.path}; give it another id, or forget the stored one"
                )
            if is_unchanged := stored and (stored.hash, stored.source) == (record.hash, record.source):
                changes.unchanged += 1
            else:
                (changes.updated if stored else changes.added).append((record.id, store))
            if not is_unchanged or parts.get(record.id) != origins[store]:
                changes.parts[record.id] = origins[store]
        changes.removed = self._gone(target, parts, seen)
        return changes

    def _gone(self, target: Collection, parts: dict[str, str], seen: set[str]) -> list[str]:
        """Return the ids to remove: what has left its input, or with `prune` all that no input has."""
        if self.prune:
            pruned = [record.id for record in target.records() if record.id not in seen]
            require_most_kept(len(pruned), target.count(), self.force or self.mirror.drop_missing)
            return pruned
        # An input keeps its conversations when their log is rotated, so one that it has erased is meant to go.
        erased = {digest for store in self.inputs for digest in erased_ids(store.database)}
        chats = conversation_ids(target.database, [*parts.keys() - seen])
        present = seen | {id for id in chats if mark_of(id, "")[0] not in erased}
        return self.mirror.dropped([store.path for store in self.inputs], self.out, parts, present, "document")


def _write(inputs: Sequence[Collection], out: Path, changes: MergeChanges) -> None:
    # Two stores' vectors of one text may differ in their last bits. Sorting picks the same store in any order.
    inputs = sorted(inputs, key=Collection.content_hash)
    recipe = {"chunk_tokens": inputs[0].database.setting("chunk_tokens", int)}
    is_new = not (out / DATABASE).exists()
    with (
        CollectionWriter.create(out, DOCUMENT_STORE, inputs[0].space, recipe)
        if is_new
        else CollectionWriter(out) as writer
    ):
        database, chosen = writer.database, changes.added + changes.updated
        if any(holds_chats(store.database) for store in inputs) and not holds_chats(database):
            make_private(out)
        for store in inputs if chosen else ():
            _copy_vectors(store, writer)
        writer.commit(((_seen_from(out, store, id), store.chunks(id)) for id, store in chosen), changes.removed)
        with database.transaction(write=True):  # if this is cut short, the next merge does it
            for id, part in changes.parts.items():
                key = database.value("SELECT key FROM records WHERE id = ?", id)
                database.run("DELETE FROM fields WHERE record = ? AND +name = ?", key, _PART)
                database.run("INSERT INTO fields VALUES (?, ?, ?)", key, _PART, part)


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
