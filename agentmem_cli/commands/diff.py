"""agentmem diff"""

from pathlib import Path
from typing import Annotated

from typer import Argument

from agentmem_cli.console import emit, emit_json
from agentmem_cli.options import Common, flag, with_groups
from agentmem_stores.errors import GateError

EXAMPLE = "agentmem diff yesterday/rules rules"


@with_groups
def command(
    *,
    old: Annotated[Path, Argument(help="A guideline store.")],
    new: Annotated[Path, Argument(help="Another.")],
    exit_code: Annotated[bool, flag("--exit-code", "Exit 3 if they differ.")] = False,
    common: Common,
) -> None:
    """Show which guidelines were added, removed and changed between two stores."""
    from agentmem_stores.guidelines.playbook import open_playbook
    from agentmem_stores.guidelines.upkeep import difference

    found = difference(open_playbook(old), open_playbook(new))
    if common.json:
        emit_json(found)
    for kind, sign in {} if common.json else {"removed": "-", "added": "+", "changed": "~"}.items():
        for entry in found[kind]:
            emit(f"{sign} {entry['id']} ({entry['support']} episodes, {entry['tasks']} tasks) {entry['text']}")
            for name, (before, after) in entry.get("changes", {}).items():
                emit(f"    {name}: {before} -> {after}")
    if exit_code and any(found.values()):
        raise GateError(", ".join(f"{len(entries)} {kind}" for kind, entries in found.items()))
