"""The one table of artifact kinds. It names each kind's code without importing it, so any module may read it."""

from dataclasses import dataclass
from importlib import import_module
from typing import Any

DOCUMENT_STORE, FACT_STORE = "document-store", "fact-store"


@dataclass(frozen=True)
class ArtifactKind:
    """What the shared code knows of one kind. A function is named as `module:function`, within `agentmem_stores`.

    Attributes:
        format: The newest format version that this release reads and writes.
        parse: For a file, a function of an `Artifact` that raises `ArtifactError` if its contents are malformed.
        describe: For a store, a function of its path that returns what `inspect` shows.
        check: For a store, a function of its path and the expected models that returns what `verify` shows:
            the number of files read, the problems and the warnings.
        has_passages: Whether a store of this kind can be opened as a `Collection`.
        forget_refusal: Why `collection.writing.forget` must not erase from it, worded to follow the store's path.
    """

    format: int
    parse: str | None = None
    describe: str = "collection.checking:describe_collection_at"
    check: str = "collection.checking:check_collection_at"
    has_passages: bool = True
    forget_refusal: str | None = None


ARTIFACT_KINDS = {
    "skill": ArtifactKind(3, parse="skill_file:skill_of"),
    "skill-text": ArtifactKind(2),
    "skill-reader": ArtifactKind(1),
    DOCUMENT_STORE: ArtifactKind(1),
    "vectors": ArtifactKind(1),
    "memorilla": ArtifactKind(3),
    "guideline-store": ArtifactKind(
        3, describe="guidelines.checking:describe_store", check="describe:check_guidelines", has_passages=False
    ),
    "guideline-index": ArtifactKind(1),
    FACT_STORE: ArtifactKind(
        3,
        describe="facts.reports:describe_facts",
        check="facts.reports:check_facts",
        forget_refusal="is a fact store, whose ledger must be erased too; use forget_facts",
    ),
    "romem": ArtifactKind(2),
    "romem-bank": ArtifactKind(1),
}


def artifact_kind(name: str | None) -> ArtifactKind:
    """Look up a kind. One that is not in the table gets the defaults."""
    return ARTIFACT_KINDS.get(name or "", ArtifactKind(0))


def load_function(reference: str) -> Any:
    """Import a function that the table names."""
    module, _, function = reference.partition(":")
    return getattr(import_module(f"agentmem_stores.{module}"), function)
