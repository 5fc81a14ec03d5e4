"""agentmem diff"""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

from agentmem_cli.console import emit, emit_json
from agentmem_cli.options import Common
from agentmem_compilers.jobs.flags import Flag
from agentmem_stores.errors import GateError

EXAMPLE = "agentmem diff yesterday/rules rules"


@dataclass(frozen=True, kw_only=True)
class Diff(Common):
    old: Annotated[Path, Flag("A guideline store.", is_argument=True)]
    new: Annotated[Path, Flag("Another.", is_argument=True)]
    exit_code: Annotated[bool, Flag("Exit 3 if they differ.")] = False


def command(*, job: Diff) -> None:
    from agentmem_stores.guidelines.playbook import open_playbook
    from agentmem_stores.guidelines.upkeep import difference

    found = difference(open_playbook(job.old), open_playbook(job.new))
    if job.json:
        emit_json(found)
    else:
        for kind, sign in (("removed", "-"), ("added", "+"), ("changed", "~")):
            for entry in found[kind]:
                emit(f"{sign} {entry['id']} ({entry['support']} episodes, {entry['tasks']} tasks) {entry['text']}")
                for name, (before, after) in entry.get("changes", {}).items():
                    emit(f"    {name}: {before} -> {after}")
    if job.exit_code and any(found.values()):
        raise GateError(", ".join(f"{len(entries)} {kind}" for kind, entries in found.items()))
