"""Showing groups of options to typer as flags.

A command takes a group by annotating a parameter with the group's dataclass. The groups that the Python functions share
are declared in `agentmem`; the ones here matter only on the command line.
"""

import dataclasses
import functools
import inspect
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from types import NoneType, UnionType
from typing import Annotated, Any, get_args

import typer

from agentmem_cli.config import apply_config
from agentmem_compilers.jobs.flags import Flag, Option, Options, PathLike, options_of
from agentmem_compilers.jobs.options import CommonOptions

# A keyword may take several types. Its flag takes the command-line type of the first of these that is among them.
_FLAG_TYPES: dict[Any, Any] = {
    Sequence[PathLike]: list[Path],
    Sequence[str]: list[str],
    os.PathLike[str]: Path,
    str: str,
}


def flag(name: str, help: str, metavar: str | None = None) -> Any:
    return typer.Option(name, help=help, metavar=metavar)


Reranker = Annotated[str | None, flag("--reranker", "Cross-encoder that reorders the best hits.", "MODEL")]


@dataclass(frozen=True, kw_only=True)
class Output(Options):
    json: Annotated[bool, Flag("Print JSON.")] = False
    quiet: Annotated[bool, Flag("Print only data, warnings and errors.")] = False
    config: Annotated[Path | None, Flag("Defaults for flags. Default: agentmem.yaml.")] = None


@dataclass(frozen=True, kw_only=True)
class Common(CommonOptions, Output):
    """The flags that every command takes."""


def with_groups(command: Callable[..., None]) -> Callable[..., None]:
    """Replace each dataclass parameter by its options, and build the dataclass again for the call."""
    parameters = inspect.signature(command).parameters.values()
    groups: dict[str, Any] = {p.name: p.annotation for p in parameters if dataclasses.is_dataclass(p.annotation)}
    flat = [parameter.replace(kind=parameter.KEYWORD_ONLY) for parameter in parameters if parameter.name not in groups]
    flat += [_parameter(option) for group in groups.values() for option in options_of(group)]

    @functools.wraps(command)
    def call(**values: Any) -> None:
        built = {
            name: group(**{option.keyword: values.pop(option.keyword) for option in options_of(group)})
            for name, group in groups.items()
        }
        command(**values, **built)

    vars(call)["__signature__"] = inspect.Signature(flat)
    call.__annotations__ = {parameter.name: parameter.annotation for parameter in flat}
    return call


def _parameter(option: Option) -> inspect.Parameter:
    shown: dict[str, Any] = {"help": option.flag.help, "metavar": option.flag.metavar}
    if option.keyword == "config":  # it sets the other flags' defaults, so it is read before them
        shown |= {"is_eager": True, "callback": apply_config}
    spellings = filter(None, (option.spelling, option.flag.short))
    declaration = typer.Argument(**shown) if option.flag.is_argument else typer.Option(*spellings, **shown)
    members = get_args(option.type) if isinstance(option.type, UnionType) else (option.type,)
    flag_type = next((flag_type for member, flag_type in _FLAG_TYPES.items() if member in members), members[0])
    return inspect.Parameter(
        option.keyword,
        inspect.Parameter.KEYWORD_ONLY,
        default=inspect.Parameter.empty if option.is_required else option.default,
        annotation=Annotated[flag_type | None if NoneType in members else flag_type, declaration],
    )
