"""agentmem.yaml: defaults for flags. Top-level keys serve every command that has the flag; a command's section wins."""

import difflib
import os
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import typer

from agentmem_compilers.jobs.flags import Option, PathLike
from agentmem_compilers.models.hub import PREFIX as HUB_PREFIX
from agentmem_stores.errors import InputError
from agentmem_stores.sources.tables import field_name
from agentmem_stores.sources.text import load_yaml, read_text

DEFAULT_FILE = Path("agentmem.yaml")
_MAX_BYTES = 2**20


def apply_config(context: typer.Context, path: Path | None) -> Path | None:
    """The callback of --config, which runs before any other flag is read. Returns the file in use."""
    if context.resilient_parsing:  # the shell is asking for completions
        return path
    # A hook runs in whatever project its agent has open, and that project must not set its flags.
    if path is None and (context.info_name == "hook" or not DEFAULT_FILE.is_file()):
        return None
    path = path or DEFAULT_FILE
    loaded = load_yaml(read_text(path, limit=_MAX_BYTES), str(path))[0] or {}
    current = field_name(context.info_name or "")
    flags = {current: _flags(context.command)}
    if not _holds_only(loaded, flags[current]):
        root: Any = context.find_root().command
        flags = {field_name(name): _flags(command) for name, command in root.commands.items()}
    shared = _settings(loaded, {*flags, *(flag for known in flags.values() for flag in known)}, str(path))
    named = {name: shared.pop(name) for name in flags if name in shared and not _is_flag(name, shared[name], flags)}
    sections = {name: _settings(named.get(name, {}), known, f"{path}, under {name}") for name, known in flags.items()}
    if current == "forget":  # a default meant for reading must never choose what is erased
        shared.pop("scope", None)
    chosen = {flag: value for flag, value in (shared | sections[current]).items() if flag in flags[current]}
    context.default_map = {
        flags[current][flag].keyword: _resolved(flags[current][flag], value, path) for flag, value in chosen.items()
    }
    return path


def _holds_only(loaded: object, flags: dict[str, Option]) -> bool:
    """Whether the file sets only this command's flags, and so can be checked without building the other commands."""
    return isinstance(loaded, dict) and all(field_name(k) in flags and isinstance(v, str) for k, v in loaded.items())


def _is_flag(name: str, value: object, flags: dict[str, dict[str, Option]]) -> bool:
    """`review` names both a command and a flag."""
    return isinstance(value, str) and any(name in known for known in flags.values())


def _flags(command: Any) -> dict[str, Option]:
    """The options that the file may set, each under its flag spelled as a key."""
    flags = (option for option in command.options if not option.flag.is_argument and option.keyword != "config")
    return {field_name(option.spelling[2:]): option for option in flags}


def _settings(loaded: object, known: Iterable[str], where: str) -> dict[str, Any]:
    if not isinstance(loaded, dict):
        raise InputError(f"{where}: expected `flag: value` lines")
    settings = {field_name(key).lstrip("_"): value for key, value in loaded.items() if value is not None}
    for key in settings.keys() - set(known):
        close = difflib.get_close_matches(key, list(known), 1)
        raise InputError(f"{where}: there is no setting {key}" + (f"; did you mean {close[0]}?" if close else ""))
    return settings


def _resolved(option: Option, value: object, file: Path) -> str | list[str]:
    """Paths in the file are relative to the file. A model's name is taken as a path only if that exists."""
    types, items = option.types, [*map(str, value if isinstance(value, list) else [value])]
    if Sequence[PathLike] in types:
        return [str(file.parent / Path(item).expanduser()) for item in items]
    if Sequence[str] in types or list[str] in types:
        return items
    if not isinstance(value, str):
        raise InputError(f"{file}: {field_name(option.spelling[2:])} takes one value, not a list or a section")
    takes_path = Path in types or os.PathLike[str] in types
    if not takes_path or value == "-" or value.startswith(HUB_PREFIX):
        return value
    beside, may_be_name = file.parent / Path(value).expanduser(), Path in types and str in types
    return value if may_be_name and not beside.exists() else str(beside)
