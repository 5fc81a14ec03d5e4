"""agentmem.yaml: defaults for flags. Top-level keys serve every command that has the flag; a command's section wins."""

import difflib
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import typer

from agentmem_compilers.models.hub import PREFIX as HUB_PREFIX
from agentmem_stores.errors import InputError
from agentmem_stores.sources.tables import field_name
from agentmem_stores.sources.text import load_yaml, read_text

DEFAULT_FILE = Path("agentmem.yaml")
_MAX_BYTES = 2**20
_PATH_FLAGS = {"out", "prompts", "skills", "input", "stamp", "depfile", "report", "baseline", "docs", "memorilla", "qa"}
_PATH_FLAGS |= {"guidelines", "outcomes", "held_out", "review", "facts", "general", "pool", "romem", "bank", "env"}
_PATH_FLAGS |= {"tools", "system_file"}
_NAME_OR_PATH_FLAGS = {"model", "encoder", "from", "small", "roles", "writer", "judge", "teacher", "recogniser"}


def apply_config(context: typer.Context, path: Path | None) -> Path | None:
    """The callback of --config, which runs before any other flag is read. Returns the file in use."""
    if context.resilient_parsing:  # the shell is asking for completions
        return path
    if path is None and not DEFAULT_FILE.is_file():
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
    context.default_map = {flags[current][flag]: _resolved(flag, value, path) for flag, value in chosen.items()}
    return path


def _holds_only(loaded: object, flags: dict[str, str]) -> bool:
    """Whether the file sets only this command's flags, and so can be checked without building the other commands."""
    return isinstance(loaded, dict) and all(field_name(k) in flags and isinstance(v, str) for k, v in loaded.items())


def _is_flag(name: str, value: object, flags: dict[str, dict[str, str]]) -> bool:
    """`review` names both a command and a flag."""
    return isinstance(value, str) and any(name in known for known in flags.values())


def _flags(command: Any) -> dict[str, str]:
    """Each flag, spelled as a key, and its parameter's name."""
    options = ((parameter.opts[0], parameter.name) for parameter in command.params)
    return {field_name(flag[2:]): name for flag, name in options if flag.startswith("--") and flag != "--config"}


def _settings(loaded: object, known: Iterable[str], where: str) -> dict[str, Any]:
    if not isinstance(loaded, dict):
        raise InputError(f"{where}: expected `flag: value` lines")
    settings = {field_name(key).lstrip("_"): value for key, value in loaded.items() if value is not None}
    for key in settings.keys() - set(known):
        close = difflib.get_close_matches(key, list(known), 1)
        raise InputError(f"{where}: there is no setting {key}" + (f"; did you mean {close[0]}?" if close else ""))
    return settings


def _resolved(flag: str, value: object, file: Path) -> str | list[str]:
    """Paths in the file are relative to the file."""
    if flag == "examples":
        return [
            str(file.parent / Path(str(item)).expanduser()) for item in (value if isinstance(value, list) else [value])
        ]
    if flag in ("where", "redact", "many", "skill", "pin", "kind"):
        return [str(item) for item in (value if isinstance(value, list) else [value])]
    if not isinstance(value, str):
        raise InputError(f"{file}: {flag} takes one value, not a list or a section")
    may_be_path = flag in _PATH_FLAGS | _NAME_OR_PATH_FLAGS and value != "-" and not value.startswith(HUB_PREFIX)
    beside = file.parent / Path(value).expanduser() if may_be_path else None
    return str(beside) if beside and (flag in _PATH_FLAGS or beside.exists()) else value
