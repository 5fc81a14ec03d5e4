"""Whose a record is. Its owner's name is its scope, and no other scope ever sees it."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from typing import TypeVar
from uuid import UUID

from agentmem_stores.errors import InputError
from agentmem_stores.sources.fields import Fields
from agentmem_stores.sources.records import Records

T = TypeVar("T")
SHARED = "*"
"""As a record's owner, this says that the record has none on purpose."""
MAX_SCOPE_CHARACTERS = 500


def scope_name(given: object, what: str = "--scope") -> str:
    """Return the scope that a caller names. The number 42 and the text "42" are the same scope."""
    if isinstance(given, bool) or not isinstance(given, str | int | UUID):
        raise InputError(f"{what} must be a name, a whole number or a UUID, not {type(given).__name__}")
    if not (name := str(given)).strip():
        raise InputError(f"{what} is empty")
    return name


def owner_name(given: object, what: str = "--scope") -> str:
    """Like `scope_name`, for a write. A user who is called `*` must not be able to write to everyone."""
    if (name := scope_name(given, what)).strip() == SHARED:
        raise InputError(f"{what} cannot be {SHARED}; leave it out to share")
    if problem := _problem_with(name):
        raise InputError(f"{what} {problem}")
    return name


def named_scope(fields: Fields) -> str | None:
    """Return the record's `scope`, which may be `SHARED`."""
    return _name(fields.widened(["scope"]), "scope")


def named_user(fields: Fields, *, user_is_author: bool = False) -> str | None:
    """Return the record's `user_id` or `user`, which stands for its scope unless a scope is given."""
    names = ["user_id"] if user_is_author else ["user_id", "user"]
    fields = fields.widened(names)
    if not (name := next(filter(fields.has, names), None)):
        return None
    # A data frame writes the number 42 as 42.0 if its column has a gap.
    is_whole = isinstance(number := fields.raw(name), float) and number.is_integer()
    return str(int(number)) if is_whole else _name(fields, name)


def owner_of(fields: Fields, given: str | None, *, user_is_author: bool = False) -> str | None:
    """Return the record's owner: a name, `SHARED`, or None if it names none. `given` is the value of `--scope`."""
    scope = named_scope(fields)
    if given and scope not in (None, given):
        raise fields.error("scope", f"is {scope!r}, but --scope is {given!r}")
    return given or scope or named_user(fields, user_is_author=user_is_author)


def stored_scope(owner: str | None) -> str | None:
    return None if owner == SHARED else owner


def checked_owners(
    rows: Iterable[tuple[str, T]],
    owner: Callable[[T], str | None],
    skipped: list[str],
    preview: Iterable[tuple[str, T]] | None,
) -> Iterator[tuple[str, T]]:
    """Yield a file's (place, record) rows, but refuse one that has no owner while another has. It is likely a mistake.

    To have such rows listed in `skipped` instead, give the same rows again as `preview`: the first owner may come late.
    """

    def refusal(place: str) -> str:
        return f"{place}: this record has no owner, though {owned} has one; name it, or write {SHARED} to share it"

    owned, blank = next((place for place, record in preview or () if stored_scope(owner(record))), None), None
    for place, record in rows:
        owned = owned or (place if stored_scope(owner(record)) else None)
        blank = blank or (None if owner(record) else place)
        if owned and blank and preview is None:
            raise InputError(refusal(blank))
        if owned and not owner(record):
            skipped.append(refusal(place))
        else:
            yield place, record


def without_blank_owners(records: Records[T], owner: Callable[[T], str | None], *, skip_bad: bool) -> Records[T]:
    """Apply `checked_owners` to records that have all been read."""
    rows, skipped = [*zip(records.places, records.items, strict=True)], [*records.skipped]
    kept = [*checked_owners(rows, owner, skipped, rows if skip_bad else None)]
    return replace(records, items=[item for _, item in kept], places=[place for place, _ in kept], skipped=skipped)


def _name(fields: Fields, field: str) -> str | None:
    if isinstance(fields.raw(field), dict | list) and fields.has(field):
        raise fields.error(field, "must be the owner's name or number; else name the owner in the field scope")
    if (name := fields.optional(field)) and (problem := _problem_with(name)):
        raise fields.error(field, problem)
    return name


def _problem_with(name: str) -> str | None:
    if "\0" in name or len(name) > MAX_SCOPE_CHARACTERS:
        return f"has a NUL character, or is over {MAX_SCOPE_CHARACTERS} characters"
    return None
