"""The one table of artifact kinds. It imports nothing of ours, so any module may read it."""

from dataclasses import dataclass

DOCUMENT_STORE = "document-store"
FACT_STORE = "fact-store"
GUIDELINE_STORE = "guideline-store"
TRAFFIC = "traffic"


@dataclass(frozen=True)
class ArtifactKind:
    """What the shared code knows of one kind.

    Attributes:
        format: The newest format version that this release reads and writes.
        has_passages: Whether a store of this kind can be opened as a `Collection`.
        forget_refusal: Why `collection.writing.forget` must not erase from it, worded to follow the store's path.
    """

    format: int
    has_passages: bool = True
    forget_refusal: str | None = None


ARTIFACT_KINDS = {
    "skill": ArtifactKind(4),
    "skill-text": ArtifactKind(2),
    "skill-guard": ArtifactKind(1),
    "skill-reader": ArtifactKind(1),
    DOCUMENT_STORE: ArtifactKind(1),
    "vectors": ArtifactKind(1),
    "memorilla": ArtifactKind(3),
    GUIDELINE_STORE: ArtifactKind(3, has_passages=False),
    "guideline-index": ArtifactKind(1),
    FACT_STORE: ArtifactKind(3, forget_refusal="is a fact store, whose ledger must be erased too; use forget_facts"),
    "romem": ArtifactKind(3),
    "romem-bank": ArtifactKind(1),
    TRAFFIC: ArtifactKind(1, has_passages=False),
}


def artifact_kind(name: str | None) -> ArtifactKind:
    """Look up a kind. One that is not in the table gets the defaults."""
    return ARTIFACT_KINDS.get(name or "", ArtifactKind(0))
