"""A module's file: its sizes, how it must be used, and who may be answered with it. This does not import torch.

A module can repeat its training documents, so it is withheld wherever one of them may not be shown.
"""

import os
from collections.abc import Collection as Items
from collections.abc import Mapping
from contextlib import closing, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from agentmem_compilers.models.settings import require_range
from agentmem_stores.artifact import Array, Artifact, read_artifact
from agentmem_stores.collection.chats import conversation_ids
from agentmem_stores.collection.database import DATABASE, Database
from agentmem_stores.collection.reading import Collection
from agentmem_stores.collection.records import View
from agentmem_stores.collection.tombstones import DocumentMark, has_erased, lacks_erased, mark_of
from agentmem_stores.errors import ArtifactError, InputError
from agentmem_stores.mirroring import origin_of

KIND = "memorilla"
LAYOUTS: Mapping[str, tuple[str, str] | None] = {"question": None, "system": ("\nMemory", "Memory")}
"""Where soft tokens go: before the question, or, as published, at the end of the system message between two texts."""
_LINEAGE_TENSOR = "lineage.documents"
_REBUILD = "build it again with `agentmem build-memorilla`"
_MAX_SELECTED_PASSAGES = 100


@dataclass(frozen=True)
class Shape:
    """`retrieval_init` starts the slots from the nearest documents. `output_scale` multiplies the soft tokens."""

    encoder_width: int
    model_width: int
    slots: int = 16
    heads: int = 8
    document_layers: int = 0
    blocks: int = 2
    dropout: float = 0.1
    retrieval_init: bool = False
    cosine_weight: float = 0.0
    output_scale: float = 1.0

    def __post_init__(self) -> None:
        sizes = (self.encoder_width, self.model_width, self.slots, self.heads, self.blocks, self.document_layers + 1)
        if not all(isinstance(size, int) and size > 0 for size in sizes) or not 0 <= self.dropout < 1:
            raise ValueError("its sizes must be positive whole numbers")
        if max(self.blocks, self.document_layers) > 64 or self.slots > 4096:
            raise ValueError("it has over 64 layers or 4,096 soft tokens")
        if self.encoder_width % self.heads:
            raise ValueError(f"{self.heads} heads do not divide the width {self.encoder_width}")


@dataclass(frozen=True)
class SelectorShape:
    """The sizes of the `tokens` variant. Of its `slots`, the last `closing_tokens` are the same for every question.

    `reach` is the distance, in tokens, over which a likely answer draws its neighbours in.
    """

    encoder_width: int
    model_width: int
    slots: int = 32
    closing_tokens: int = 2
    width: int = 48
    blocks: int = 4
    reach: int = 10
    output_scale: float = 1.0

    def __post_init__(self) -> None:
        sizes = (self.encoder_width, self.model_width, self.width, self.blocks, self.reach, self.closing_tokens + 1)
        if not all(isinstance(size, int) and size > 0 for size in (*sizes, self.slots - self.closing_tokens)):
            raise ValueError("its sizes must be positive whole numbers")
        if self.blocks > 12 or max(self.slots, self.reach) > 4096:
            raise ValueError("it has over 12 layers or 4,096 soft tokens")


def require_selector_shortlist(shortlist: int | None) -> None:
    """A selector reads every token of its passages, so it cannot take a whole store."""
    require_range("with a module of --variant tokens, --shortlist", shortlist, 1, _MAX_SELECTED_PASSAGES)


@dataclass(frozen=True)
class ModuleUse:
    """How a module was trained, and so must be used. A `shortlist` of 0 is every document."""

    layout: str
    shortlist: int
    query_prompted: bool
    document_prompt: str

    def require_store(self, store: Collection, shape: Shape | SelectorShape, module: str) -> None:
        """Refuse a store whose vectors the module was not trained on."""
        if shape.encoder_width != store.space.width:
            widths = f"{shape.encoder_width}, but those of {store.path} have {store.space.width}"
            raise ArtifactError(f"{module} reads vectors of width {widths}; encode with the module's own --encoder")
        if self.document_prompt != store.space.document_prompt:
            raise ArtifactError(
                f"{module} was trained with another document prompt than {store.path} has; "
                f"run encode-docs with --force --document-prompt {self.document_prompt!r}"
            )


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
            frozenset((id, contents) for id, contents in artifact.tensor(_LINEAGE_TENSOR, 2).tolist()),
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
        return {_LINEAGE_TENSOR: np.array(sorted(self.documents), np.int64).reshape(-1, 2)}

    def was_erased_from(self, database: Database) -> bool:
        """Tell whether this store has erased a document that the module may hold, and has not got it back."""
        return lacks_erased(database, self.documents) if self.is_complete else has_erased(database)


@dataclass
class ModuleGuard:
    """Decides for each question whether a module may be used with `store`, which may change in the meantime.

    `holds_scoped_data` is None for a file that does not say.
    """

    lineage: Lineage
    holds_scoped_data: bool | None
    store: Collection
    # For each store, the state in which it was last looked at, and whether it had erased a training document.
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


@dataclass(frozen=True)
class ModuleFile:
    artifact: Artifact
    shape: Shape | SelectorShape
    usage: ModuleUse
    lineage: Lineage

    @property
    def selector(self) -> SelectorShape | None:
        """The shape, if this module is of the `tokens` variant."""
        return self.shape if isinstance(self.shape, SelectorShape) else None

    @property
    def holds_scoped_data(self) -> bool | None:
        """Whether it was trained on scoped data. None for older files, trained on every scope with no record of it."""
        default = False if self.lineage.is_complete else None
        recorded: bool | None = self.artifact.manifest.get("report", {}).get("scoped_data", default)
        return recorded

    @property
    def left_to_text(self) -> list[str]:
        """The kinds of passage that its build did not show it to read."""
        kinds: list[str] = self.artifact.manifest.get("report", {}).get("left_to_text", [])
        return kinds

    def guard(self, store: Collection) -> ModuleGuard:
        return ModuleGuard(self.lineage, self.holds_scoped_data, store)


def read_module(path: Path) -> ModuleFile:
    if not path.is_file():
        raise InputError(f"{path} is not a module file; make one with `agentmem build-memorilla STORE --out {path}`")
    artifact = read_artifact(path, KIND)
    try:
        usage = ModuleUse(**artifact.field("usage", dict))
        LAYOUTS[usage.layout]
        sizes = artifact.field("shape", dict)
        shape = SelectorShape if "closing_tokens" in sizes else Shape
        return ModuleFile(artifact, shape(**sizes), usage, Lineage.stored(artifact))
    except (TypeError, ValueError, KeyError) as error:
        raise artifact.damaged(f"its manifest does not describe a module: {error}") from error
