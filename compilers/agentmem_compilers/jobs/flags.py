"""Options that are declared once, and serve both as a function's keywords and as a command's flags.

An option is a dataclass field annotated with a `Flag`. The keyword `max_new_tokens` is the flag `--max-new-tokens`.
"""

import dataclasses
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, get_args, overload

from agentmem_stores.errors import InputError

PathLike = str | os.PathLike[str]
Paths = PathLike | Sequence[PathLike]
Texts = str | Sequence[str]
ModelName = str | Path
"""A hub id, or a folder."""


@dataclass(frozen=True)
class Flag:
    """On the command line, an option that `is_argument` is given by its place and has no flag."""

    help: str
    metavar: str | None = None
    is_argument: bool = False


@dataclass(frozen=True)
class Option:
    keyword: str
    type: Any
    default: Any
    flag: Flag

    @property
    def spelling(self) -> str:
        return "--" + self.keyword.rstrip("_").replace("_", "-")

    @property
    def is_required(self) -> bool:
        return self.default is dataclasses.MISSING


def options_of(group: Any) -> Iterator[Option]:
    """The options that the class declares itself come first, and then those that it inherits."""
    fields = {field.name: field for field in dataclasses.fields(group)}
    for name in dict.fromkeys(name for base in group.__mro__ for name in vars(base).get("__annotations__", ())):
        match get_args(fields[name].type):
            case [annotation, Flag() as flag]:
                yield Option(name, annotation, fields[name].default, flag)


@overload
def as_path(value: PathLike) -> Path: ...
@overload
def as_path(value: PathLike | None) -> Path | None: ...
def as_path(value: PathLike | None) -> Path | None:
    return None if value is None else Path(value)


def as_paths(value: Paths | None) -> list[Path]:
    return [Path(value)] if isinstance(value, str | os.PathLike) else [*map(Path, value or ())]


def as_texts(value: Texts | None) -> list[str]:
    return [value] if isinstance(value, str) else list(value or ())


def as_name(value: ModelName | None) -> str | None:
    return None if value is None else str(value)


def valid_scope(scope: object) -> str | None:
    """A Python caller may name a scope by a number or a UUID."""
    from agentmem_stores.sources.owners import scope_name

    return None if scope is None else valid_text(scope_name(scope), "--scope")


def valid_text(text: str, name: str) -> str:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise InputError(f"{name} has bytes that are not valid text in this locale") from error
    return text
