"""agentmem forget"""

from pathlib import Path
from typing import Annotated

from typer import Argument

from agentmem_cli.console import Reporter, emit, emit_json
from agentmem_cli.options import Common, flag, with_groups
from agentmem_compilers.jobs.flags import valid_text

EXAMPLE = (
    "agentmem forget docs policies/2024.pdf\nagentmem forget docs --scope acme\nagentmem forget rules logs/monday.jsonl"
)


@with_groups
def command(
    *,
    store: Annotated[Path, Argument(help="A document, fact or guideline store.")],
    ids: Annotated[
        list[str] | None, Argument(metavar="[ID]...", help="As `inspect --ids` shows them, or logs to retract.")
    ] = None,
    scope: Annotated[
        str | None, flag("--scope", "Every record of this scope; with ids, they must be in it.", "NAME")
    ] = None,
    common: Common,
) -> None:
    """Erase records from a store: their text, their vectors, and cached model output."""
    from agentmem_compilers.workflows.stores import open_store

    named, scope = [valid_text(id, "an id") for id in ids or ()], scope and valid_text(scope, "--scope")
    erased = open_store(store).forget(named, scope, common.encoding, Reporter(common.quiet))
    if common.json:
        emit_json({"removed": len(erased["ids"]), **erased})
    else:
        emit(f"{store}: {len(erased['ids']):,} removed")
