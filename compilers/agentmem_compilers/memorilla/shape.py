"""A module's sizes and its file. This does not import torch."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from agentmem_compilers.memorilla.lineage import Guard, Lineage
from agentmem_compilers.models.runtime import Runtime
from agentmem_stores.artifact import Artifact, read_artifact
from agentmem_stores.collection.reading import Collection
from agentmem_stores.errors import ArtifactError, InputError

KIND = "memorilla"
LAYOUTS: Mapping[str, tuple[str, str] | None] = {"question": None, "system": ("\nMemory", "Memory")}
"""Where soft tokens go: before the question, or, as published, at the end of the system message between two texts."""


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


@dataclass(frozen=True)
class Usage:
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
class ModuleFile:
    artifact: Artifact
    shape: Shape | SelectorShape
    usage: Usage
    lineage: Lineage

    @property
    def selector(self) -> SelectorShape | None:
        """The shape, if this module is of the `tokens` variant."""
        return self.shape if isinstance(self.shape, SelectorShape) else None

    @property
    def report(self) -> dict[str, Any]:
        return self.artifact.field("report", dict)

    @property
    def holds_scoped_data(self) -> bool | None:
        """Whether it was trained on scoped data. None for older files, trained on every scope with no record of it."""
        default = False if self.lineage.is_complete else None
        recorded: bool | None = self.artifact.manifest.get("report", {}).get("scoped_data", default)
        return recorded

    def guard(self, store: Collection) -> Guard:
        return Guard(self.lineage, self.holds_scoped_data, store)

    def location(self, role: str) -> str:
        return self.artifact.location(role)

    def require_models(self, runtime: Runtime) -> None:
        runtime.add_needs_of(self.artifact)


def read_module(path: Path) -> ModuleFile:
    if not path.is_file():
        raise InputError(f"{path} is not a module file; make one with `agentmem build-memorilla STORE --out {path}`")
    artifact = read_artifact(path, KIND)
    try:
        usage = Usage(**artifact.field("usage", dict))
        LAYOUTS[usage.layout]
        sizes = artifact.field("shape", dict)
        shape = SelectorShape if "closing_tokens" in sizes else Shape
        return ModuleFile(artifact, shape(**sizes), usage, Lineage.stored(artifact))
    except (TypeError, ValueError, KeyError) as error:
        raise artifact.damaged(f"its manifest does not describe a module: {error}") from error
