"""Options that are declared once, and serve as a function's keywords, a command's flags and the job's settings.

An option is a dataclass field annotated with a `Flag`. The keyword `max_new_tokens` is the flag `--max-new-tokens`.
"""

import dataclasses
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from types import UnionType
from typing import Any, get_args, overload

from agentmem_compilers.models.settings import require_range
from agentmem_stores.errors import InputError

PathLike = str | os.PathLike[str]
Paths = PathLike | Sequence[PathLike]
Texts = str | Sequence[str]
ModelName = str | Path
"""A hub id, or a folder."""


@dataclass(frozen=True)
class Flag:
    """An option's help, and the values that it takes: a range with both its ends, or some choices.

    On the command line, an option that `is_argument` is given by its place and has no flag. `short` is a second
    spelling, such as -k.
    """

    help: str
    metavar: str | None = None
    is_argument: bool = False
    within: tuple[float, float] | None = None
    choices: Sequence[str] = ()
    short: str | None = None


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
    def types(self) -> tuple[Any, ...]:
        """The types that it takes, of which there are several if its type is a union."""
        return get_args(self.type) if isinstance(self.type, UnionType) else (self.type,)

    @property
    def is_required(self) -> bool:
        return self.default is dataclasses.MISSING

    def require_valid(self, value: Any) -> None:
        """None stands for a default, and passes."""
        choices = self.flag.choices
        if self.flag.within:
            require_range(self.spelling, value, *self.flag.within)
        if choices and value not in (None, *choices):
            allowed = " or ".join(choices) if len(choices) == 2 else f"one of {', '.join(choices)}"
            raise InputError(f"{self.spelling} must be {allowed}, not {value!r}")


@dataclass(frozen=True, kw_only=True)
class Options:
    """A group of options. A group whose options must agree checks that in `__post_init__`, after calling this one."""

    def __post_init__(self) -> None:
        for option in options_of(type(self)):
            option.require_valid(getattr(self, option.keyword))


def options_of(group: Any) -> Iterator[Option]:
    """The options that the class declares itself come first, and then those that it inherits."""
    fields = {field.name: field for field in dataclasses.fields(group)}
    declared = dict.fromkeys(name for base in group.__mro__ for name in vars(base).get("__annotations__", ()))
    for field in (fields[name] for name in declared if name in fields):
        match get_args(field.type):
            case [annotation, Flag() as flag]:
                yield Option(field.name, annotation, field.default, flag)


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
