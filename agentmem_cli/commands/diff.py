"""agentmem diff"""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

from agentmem_cli.console import emit, emit_json
from agentmem_cli.options import Common
from agentmem_compilers.jobs.flags import Flag
from agentmem_stores.errors import GateError, InputError

EXAMPLE = "agentmem diff yesterday/rules rules\nagentmem diff lib"
_SIGNS = {"removed": "-", "added": "+", "changed": "~"}


@dataclass(frozen=True, kw_only=True)
class Diff(Common):
    old: Annotated[Path, Flag("A guideline store or a skill library.", is_argument=True)]
    new: Annotated[
        Path | None, Flag("Another. Without it, a library is compared with its last versions.", "[NEW]", True)
    ] = None
    exit_code: Annotated[bool, Flag("Exit 3 if they differ.")] = False


def command(*, job: Diff) -> None:
    found = _difference(job.old, job.new)
    if job.json:
        emit_json(found)
    else:
        for line in (line for kind, sign in _SIGNS.items() for entry in found[kind] for line in _lines(sign, entry)):
            emit(line)
    if job.exit_code and any(found.values()):
        raise GateError(", ".join(f"{len(entries)} {kind}" for kind, entries in found.items()))


def _difference(old: Path, new: Path | None) -> dict[str, list[dict[str, Any]]]:
    from agentmem_stores.guidelines.playbook import open_playbook
    from agentmem_stores.guidelines.upkeep import difference
    from agentmem_stores.skill_library import is_library, open_library
    from agentmem_stores.skill_versions import library_difference

    if is_library(old):
        earlier = open_library(old).require_sound() if new else None
        return library_difference(earlier, open_library(new or old).require_sound())
    if new is None:
        raise InputError(f"{old} is not a skill library, so give another store to compare it with")
    return difference(open_playbook(old), open_playbook(new))


def _lines(sign: str, entry: dict[str, Any]) -> Iterator[str]:
    if "name" in entry:
        yield f"{sign} {entry['name']}"
    else:
        yield f"{sign} {entry['id']} ({entry['support']} episodes, {entry['tasks']} tasks) {entry['text']}"
    for name, (before, after) in entry.get("changes", {}).items():
        yield f"    {name}: {before} -> {after}"
    for part, by_kind in entry.get("lines", {}).items():
        yield from (f"    {part}: {_SIGNS[kind]} {line}" for kind, lines in by_kind.items() for line in lines)
