"""What a collection holds, and which part of it a reader may see."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from agentmem_stores.errors import InputError
from agentmem_stores.identity import ModelIdentity
from agentmem_stores.sources.tables import field_name


@dataclass(frozen=True)
class Space:
    """What makes vectors comparable. `location` finds the encoder again."""

    encoder: ModelIdentity
    location: str
    width: int
    query_prompt: str
    document_prompt: str


@dataclass(frozen=True)
class Record:
    """`hash` covers all but where it came from: `source` for people, and `origin`, a path from the store's folder."""

    id: str
    hash: str
    title: str = ""
    scope: str = ""
    metadata: Mapping[str, Any] = field(default_factory=dict)
    source: str = ""
    origin: str = ""


@dataclass(frozen=True)
class Chunk:
    """A piece of a record. `place` follows the record's source, as in `:12`. Chunks of one `hash` share a vector."""

    text: str
    place: str
    tokens: int
    hash: str


@dataclass(frozen=True)
class Passage:
    """A stored chunk with its record. `vector` is the key of its vector."""

    key: int
    vector: int
    hash: str
    id: str
    title: str
    scope: str
    source: str
    text: str
    tokens: int


@dataclass(frozen=True)
class View:
    """Records with no scope, and those of `scope`; of these, the ones that have every `where` (name, value)."""

    scope: str | None = None
    all_scopes: bool = False
    where: tuple[tuple[str, str], ...] = ()

    def __post_init__(self) -> None:
        if self.scope is not None and not self.scope.strip():
            raise InputError("--scope is empty")
        if self.scope and self.all_scopes:
            raise InputError("give either --scope or --all-scopes")

    def narrowed(self, scope: str | None) -> "View":
        """For a request that names its own scope. It cannot leave the scope that is already set."""
        if not scope:
            return self
        if self.scope not in (None, scope):
            raise InputError(f"a record asks for the scope {scope!r}, but --scope is {self.scope!r}")
        return View(scope, where=self.where)

    def condition(self) -> tuple[str, list[str]]:
        """SQL over `records`, and its parameters."""
        clauses, values = (["1"], []) if self.all_scopes else (["records.scope IN ('', ?)"], [self.scope or ""])
        for name, value in self.where:
            clauses.append("records.key IN (SELECT record FROM fields WHERE name = ? AND value = ?)")
            values += [field_name(name), comparable(value)]
        return " AND ".join(clauses), values


def comparable(value: object) -> str:
    """Filters compare as text, so that a number from JSON equals the same number from a table."""
    return re.sub(r"^(-?\d+)\.0+$", r"\1", str(value).strip().casefold())
