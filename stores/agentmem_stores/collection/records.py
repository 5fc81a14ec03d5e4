"""What a collection holds, which part of it a reader may see, and how `--where` compares fields."""

import operator
import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import lru_cache
from typing import Any

from agentmem_stores.errors import InputError
from agentmem_stores.identity import ModelIdentity
from agentmem_stores.sources.dates import first_period
from agentmem_stores.sources.fields import Fields
from agentmem_stores.sources.owners import scope_name
from agentmem_stores.sources.tables import field_name

_CONDITION = re.compile(r"(?s)([^<>=]*[^<>=\s])\s*(<=|>=|<|>|=)(.*)")
_SIGNS = {"<=": operator.le, ">=": operator.ge, "<": operator.lt, ">": operator.gt}
_NUMBER = re.compile(r"[-+]?(?:\d+\.?\d*|\.\d+)(?:e[-+]?\d{1,3})?")
_ISO_DATE = re.compile(r"\d{4}(?:-\d\d){0,2}")


@dataclass(frozen=True)
class Space:
    """The encoder and prompts that make vectors comparable. `location` is the encoder's hub id or folder."""

    encoder: ModelIdentity
    location: str
    width: int
    query_prompt: str
    document_prompt: str


@dataclass(frozen=True)
class Record:
    """One stored document or other item.

    `source` tells people where it came from, and `origin` is that file's path relative to the store's folder. `hash`
    covers the contents, and neither of those two.
    """

    id: str
    hash: str
    title: str = ""
    scope: str = ""
    metadata: Mapping[str, Any] = field(default_factory=dict)
    source: str = ""
    origin: str = ""


@dataclass(frozen=True)
class Chunk:
    """A piece of a record.

    `place` is appended to the record's source to cite it, as in `:12`. Chunks with the same `hash` share a vector.
    """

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
    metadata: Mapping[str, Any] = field(default_factory=dict, compare=False)


@dataclass(frozen=True)
class View:
    """The records that a reader may see: those with no scope, and those of `scope`.

    A record must also have every (name, value) of `where`, and lie within every (name, sign, bound) of `ranges`. A sign
    is <, <=, > or >=.
    """

    scope: str | None = None
    all_scopes: bool = False
    where: tuple[tuple[str, str], ...] = ()
    ranges: tuple[tuple[str, str, str], ...] = ()

    def __post_init__(self) -> None:
        if self.scope is not None:
            object.__setattr__(self, "scope", scope_name(self.scope))
        if self.scope and self.all_scopes:
            raise InputError("give either --scope or --all-scopes")
        for name, sign, bound in self.ranges:
            if sign not in _SIGNS or not _is_bound(bound):
                raise InputError(f"--where {name}{sign}{bound}: a range needs a number, or a date as YYYY-MM-DD")

    @property
    def is_filtered(self) -> bool:
        return bool(self.where or self.ranges)

    def filtered(self, conditions: Iterable[str]) -> "View":
        """Return the view with these filters added. Each is NAME=VALUE, or a range such as NAME>=BOUND."""
        where, ranges = [*self.where], [*self.ranges]
        for text in conditions:
            if not (parts := _CONDITION.fullmatch(text)):
                raise InputError("--where takes NAME=VALUE, or a range such as NAME>=BOUND")
            name, sign, value = parts.groups()
            if sign == "=":
                where.append((name, value))
            else:
                ranges.append((name, sign, value))
        return replace(self, where=tuple(where), ranges=tuple(ranges))

    def admits(self, metadata: Mapping[str, Any]) -> bool:
        """Tell whether a record with these fields passes the filters."""
        fields = set(filterable(metadata) if self.is_filtered else ())
        return all((field_name(name), _comparable(value)) in fields for name, value in self.where) and all(
            any(given == field_name(name) and in_range(value, sign, bound) for given, value in fields)
            for name, sign, bound in self.ranges
        )

    def narrowed(self, scope: str | None) -> "View":
        """Return the view for a request that names a scope. A scope that is already set cannot be changed."""
        if scope in (None, ""):
            return self
        if self.scope not in (None, scope := scope_name(scope)):
            raise InputError(f"a record asks for the scope {scope!r}, but --scope is {self.scope!r}")
        return replace(self, scope=scope, all_scopes=False)

    def condition(self) -> tuple[str, list[str]]:
        """Return a SQL condition on `records` that selects the view, and its parameters."""
        in_scope, values = self.scope_condition("records")
        clauses = [in_scope]
        for name, value in self.where:
            clauses.append("records.key IN (SELECT record FROM fields WHERE name = ? AND value = ?)")
            values += [field_name(name), _comparable(value)]
        for name, sign, bound in self.ranges:
            clauses.append("records.key IN (SELECT record FROM fields WHERE name = ? AND in_range(value, ?, ?))")
            values += [field_name(name), sign, bound]
        return " AND ".join(clauses), values

    def scope_condition(self, table: str) -> tuple[str, list[str]]:
        """Return the scope's part of `condition`, for any table that has a `scope` column."""
        return ("1", []) if self.all_scopes else (f"{table}.scope IN ('', ?)", [self.scope or ""])

    def owner_condition(self, table: str) -> tuple[str, list[str]]:
        """Like `scope_condition`, for conversations. One with no owner is not shared, so no scope sees it."""
        return ("1", []) if self.all_scopes else (f"{table}.scope = ?", [self.scope or ""])


def filterable(metadata: Mapping[str, Any]) -> Iterator[tuple[str, str]]:
    """Yield each field's name and value as filters compare them. A list gives one pair for each of its items."""
    for name, values in metadata.items():
        for value in values if isinstance(values, list) else [values]:
            if value is not None and not isinstance(value, dict | list):
                yield field_name(name), _comparable(value)


def _comparable(value: object) -> str:
    """Filters compare as text, so that a number from JSON equals the same number from a table."""
    return re.sub(r"^(-?\d+)\.0+$", r"\1", str(value).strip().casefold())


def _is_bound(text: str) -> bool:
    return bool(_NUMBER.fullmatch(text := text.strip().lower()) or _date(text))


@lru_cache(2**14)
def in_range(value: str, sign: str, bound: str) -> bool:
    """Compare two numbers, or two dates at the coarser one's precision, so every day of May is `<=2024-05`.

    A value of any other kind is never in range.
    """
    value, bound = value.strip().lower(), bound.strip().lower()
    if _NUMBER.fullmatch(value) and _NUMBER.fullmatch(bound):
        return bool(_SIGNS[sign](float(value), float(bound)))
    if not (date := _date(value)) or not (limit := _date(bound)):
        return False
    shared = min(len(date), len(limit))
    return bool(_SIGNS[sign](date[:shared], limit[:shared]))


def _date(text: str) -> str | None:
    if _ISO_DATE.fullmatch(text):
        return text
    period = first_period(text) if re.search("[a-z]{3}", text) else None
    if period and period[0].isdigit():
        return period
    with suppress(ValueError):
        moment = Fields({"date": text.upper()}, ["date"]).moment("date")
        return moment and moment[: None if ":" in text else len("YYYY-MM-DD")]
    return None
