"""What a module was trained on, and who may therefore be answered with it.

A module can repeat its training documents, so it is withheld wherever one of them may not be shown.
"""

import os
from collections.abc import Collection as Items
from contextlib import closing, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from agentmem_stores.artifact import Array, Artifact
from agentmem_stores.collection.chats import conversation_ids
from agentmem_stores.collection.database import DATABASE, Database
from agentmem_stores.collection.reading import Collection
from agentmem_stores.collection.records import View
from agentmem_stores.collection.tombstones import DocumentMark, has_erased, lacks_erased, mark_of
from agentmem_stores.errors import ArtifactError
from agentmem_stores.mirroring import origin_of

TENSOR = "lineage.documents"
_REBUILD = "build it again with `agentmem build-memorilla`"


@dataclass(frozen=True)
class Lineage:
    """The documents that a module was trained on in all its stages, and the stores that they were in.

    Without `is_complete`, a stage was trained by an earlier release, which did not list its documents.
    """

    documents: frozenset[DocumentMark] = frozenset()
    stores: frozenset[Path] = frozenset()
    has_ownerless_chats: bool = False
    is_complete: bool = True

    @classmethod
    def stored(cls, artifact: Artifact) -> "Lineage":
        if "lineage" not in artifact.manifest:
            return cls(is_complete=False)
        fields, folder = artifact.field("lineage", dict), artifact.path.resolve().parent
        return cls(
            frozenset((id, contents) for id, contents in artifact.tensor(TENSOR, 2).tolist()),
            frozenset(Path(os.path.normpath(folder / store)) for store in fields["stores"]),
            fields["has_ownerless_chats"],
            fields["is_complete"],
        )

    def extended(self, store: Collection, ids: Items[str]) -> "Lineage":
        """Return the lineage after a further stage, on these documents."""
        with store.reading():
            records = {id: store.record(id) for id in ids}  # None if it was erased during training
            chats = conversation_ids(
                store.database, [id for id, record in records.items() if record and not record.scope]
            )
        return Lineage(
            self.documents | {mark_of(id, record.hash if record else "") for id, record in records.items()},
            self.stores | {store.path.resolve()},
            self.has_ownerless_chats or bool(chats),
            self.is_complete,
        )

    def fields(self, out: Path) -> dict[str, Any]:
        stores = sorted(origin_of(store, out.resolve().parent) for store in self.stores)
        return {"stores": stores, "has_ownerless_chats": self.has_ownerless_chats, "is_complete": self.is_complete}

    def tensors(self) -> dict[str, Array]:
        return {TENSOR: np.array(sorted(self.documents), np.int64).reshape(-1, 2)}

    def was_erased_from(self, database: Database) -> bool:
        """Tell whether this store has erased a document that the module may hold, and has not got it back."""
        return lacks_erased(database, self.documents) if self.is_complete else has_erased(database)


@dataclass
class Guard:
    """Decides for each question whether a module may be used with `store`, which may change in the meantime.

    `holds_scoped_data` is None for a file that does not say.
    """

    lineage: Lineage
    holds_scoped_data: bool | None
    store: Collection
    _verdicts: dict[Path, tuple[object, bool]] = field(default_factory=dict)

    def objection(self, view: View) -> str | None:
        """Return why the module must not answer this reader, worded to follow its name, or None if it may."""
        lineage = self.lineage
        if erasure := self.erasure():
            return f"{erasure}; {_REBUILD}"
        if self.holds_scoped_data is None and not view.all_scopes and self.store.has_scopes():
            return f"may have been trained on the documents of every scope; {_REBUILD}"
        if view.scope and (
            lineage.has_ownerless_chats or (not lineage.is_complete and self.store.has_ownerless_chats())
        ):
            return "may hold conversations that have no owner, which no scope may see"
        return None

    def erasure(self) -> str | None:
        """Look for an erased training document, in the store in use and in those that the module was trained on."""
        verb = "was" if self.lineage.is_complete else "may have been"
        for path in (self.store.path, *sorted(self.lineage.stores - {self.store.path.resolve()})):
            if self._was_erased_from(path):
                return f"{verb} trained on a document that has been erased from {path.resolve().name}"
        return None

    def _was_erased_from(self, path: Path) -> bool:
        if path == self.store.path:
            return self._verdict(self.store.database)
        if (path / DATABASE).is_file():
            with suppress(ArtifactError, OSError), closing(database := Database(path)):
                return self._verdict(database)
        return self._verdicts.get(path, (None, False))[1]

    def _verdict(self, database: Database) -> bool:
        with database.transaction():
            state = database.setting("id", str), database.generation
            if self._verdicts.get(database.folder, (None,))[0] != state:
                self._verdicts[database.folder] = state, self.lineage.was_erased_from(database)
        return self._verdicts[database.folder][1]
