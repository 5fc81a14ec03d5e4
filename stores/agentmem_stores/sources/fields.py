"""One record's fields, whatever format they came from."""

import ast
import re
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from datetime import UTC, datetime
from typing import Any

from agentmem_stores.sources.dates import date_in_any_language
from agentmem_stores.sources.tables import field_name
from agentmem_stores.sources.text import MAX_NESTING, decode_json

_MONTH_NAMED = ("%d %B %Y", "%d %b %Y", "%B %d %Y", "%b %d %Y", "%B %Y", "%b %Y")
_SURROGATE = re.compile("[\ud800-\udfff]")


class Fields:
    """Typed access to the `known` fields of a record, by name. The other fields are in `extra`.

    Every method raises ValueError with a message that names the field.
    """

    def __init__(self, raw: object, known: Collection[str], prefix: str = "") -> None:
        if not isinstance(raw, Mapping):
            raise ValueError(f"{prefix.rstrip('.') or 'a record'} must have named fields, not be {_kind(raw)}")
        self._prefix = prefix
        self._values: dict[str, Any] = {}
        self.extra: dict[str, Any] = {}
        for name, value in raw.items():
            _check_value(value, prefix + ascii(name)[1:-1], 0)
            _check_value(name, "name", 0)
            self._sort(name, value, known)

    def _sort(self, name: str, value: object, known: Collection[str]) -> None:
        if (key := field_name(name)) not in known:
            self.extra[name] = value
        elif key in self._values:
            raise self.error(key, "appears twice")
        else:
            self._values[key] = value

    def error(self, name: str, problem: str) -> ValueError:
        return ValueError(f"field {self._prefix}{name} {problem}")

    def hint(self, what: str) -> str:
        """The end of a message on a missing field. It names the unknown fields, as one of them may be misspelled."""
        return f"; the {what} has {', '.join(map(ascii, [*self.extra][:6]))}" if self.extra else ""

    def widened(self, known: Collection[str]) -> "Fields":
        """The same record, with these fields also known, so that they move out of `extra`."""
        wider = Fields({}, (), self._prefix)  # the values have been checked, which takes most of the time
        wider._values = dict(self._values)
        for name, value in self.extra.items():
            wider._sort(name, value, known)
        return wider

    def raw(self, name: str) -> Any:
        return self._values.get(name)

    def has(self, name: str) -> bool:
        value = self._values.get(name)
        return bool(value.strip()) if isinstance(value, str) else value not in (None, [])

    def verbatim(self, name: str) -> str | None:
        """The field's text with its surrounding spaces kept, as a regular expression needs them."""
        return self._as_text(self._values[name], name) if self.has(name) else None

    def optional(self, name: str) -> str | None:
        return (self.verbatim(name) or "").strip() or None

    def text(self, name: str) -> str:
        if (text := self.optional(name)) is None:
            raise self.error(name, "is missing or empty")
        return text

    def texts(self, name: str) -> tuple[str, ...]:
        """The texts in a field that holds a list or a single value."""
        texts = (self._as_text(item, name).strip() for item in self._list(name) if item is not None)
        return tuple(text for text in texts if text)

    def records(
        self, name: str, known: Collection[str], convert: Callable[[Any], Any] = lambda item: item
    ) -> list["Fields"]:
        items = map(convert, self._list(name))
        return [Fields(item, known, f"{self._prefix}{name}[{i}].") for i, item in enumerate(items)]

    def objects(self, name: str) -> list[dict[str, Any]] | None:
        """The field's list of objects, which may be empty. None if the field is missing or holds anything else."""
        value = self._values.get(name)
        if isinstance(value, str) and re.match(r"\s*\[\s*(\{|\]\s*$)", value):
            value = self._list(name)
        return value if isinstance(value, list) and all(isinstance(item, dict) for item in value) else None

    def moment(self, name: str) -> str | None:
        """The field's date or time, as ISO 8601 in UTC."""
        if (text := self.optional(name)) is None:
            return None
        try:
            moment = _parse_moment(text)
            return (moment.astimezone(UTC) if moment.tzinfo else moment.replace(tzinfo=UTC)).isoformat()
        except (ValueError, OverflowError) as error:
            raise self.error(name, f"{text!r} is not one clear date; write it as YYYY-MM-DD") from error

    def _list(self, name: str) -> list[Any]:
        if not self.has(name):
            return []
        value = self._values[name]
        # A table's cell holds a list as JSON, or as pandas prints it.
        if isinstance(value, str) and re.fullmatch(r"""\[\s*(["'{].*)?\]""", cell := value.strip(), re.DOTALL):
            try:
                value = decode_json(cell)[0] if "'" not in cell[:3] else _python_list(cell)
            except ValueError as error:
                raise self.error(name, 'is a broken list; write it as JSON, such as ["a", "b"]') from error
            _check_value(value, name, 0)
        return value if isinstance(value, list) else [value]

    def _as_text(self, value: object, name: str) -> str:
        if not isinstance(value, str | int | float):
            raise self.error(name, f"must be text, not {_kind(value)}")
        return str(value).lower() if isinstance(value, bool) else str(value)


def _python_list(cell: str) -> Any:
    try:
        return ast.literal_eval(cell)
    except (SyntaxError, TypeError, RecursionError, MemoryError) as error:
        raise ValueError(cell) from error


def _parse_moment(text: str) -> datetime:
    if match := re.fullmatch(r"(\d{4})(?:[-/.](\d\d?)(?:[-/.](\d\d?))?)?", text):
        return datetime(*(int(part or 1) for part in match.groups()))  # type: ignore[arg-type]
    if match := re.fullmatch(r"(\d\d?)[-/.](\d\d?)[-/.](\d{4})", text):
        low, high = sorted((int(match[1]), int(match[2])))
        if low != high and high <= 12:
            raise ValueError("day and month could be either way round")
        return datetime(int(match[3]), low, high)
    words = re.sub(r"(?<=\d)(st|nd|rd|th)\b|[-,.\s]+", " ", text)
    for spelling in _MONTH_NAMED:
        with suppress(ValueError):
            return datetime.strptime(words, spelling)
    with suppress(ValueError):
        return datetime.fromisoformat(text.replace("/", "-"))
    return date_in_any_language(text)


def _check_value(value: object, name: str, depth: int) -> None:
    if depth > MAX_NESTING:
        raise ValueError(f"field {name} is nested deeper than {MAX_NESTING} levels")
    if isinstance(value, str) and _SURROGATE.search(value):
        raise ValueError(f"field {name} has half of a Unicode surrogate pair")
    if isinstance(value, list | dict):
        for item in [*value, *value.values()] if isinstance(value, dict) else value:
            _check_value(item, name, depth + 1)


def _kind(value: object) -> str:
    return {list: "a list", dict: "an object", str: "text", type(None): "empty"}.get(type(value), "a number")
