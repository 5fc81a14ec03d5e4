"""agentmem forget"""

from pathlib import Path
from typing import Annotated

from typer import Argument

from agentmem_cli.console import emit, emit_json
from agentmem_cli.options import Common, flag, valid_text, with_groups

EXAMPLE = "agentmem forget docs policies/2024.pdf\nagentmem forget docs --scope acme"


@with_groups
def command(
    *,
    store: Annotated[Path, Argument(help="A document store.")],
    ids: Annotated[
        list[str] | None, Argument(metavar="[ID]...", help="As `search` and `inspect --ids` show them.")
    ] = None,
    scope: Annotated[
        str | None, flag("--scope", "Every record of this scope; with ids, they must be in it.", "NAME")
    ] = None,
    common: Common,
) -> None:
    """Erase records from a store: their text, their vectors, and cached model output."""
    from agentmem_stores.collection.writing import forget

    erased = forget(store, [valid_text(id, "an id") for id in ids or ()], scope and valid_text(scope, "--scope"))
    if common.json:
        emit_json({"removed": len(erased), "ids": erased})
    else:
        emit(f"{store}: {len(erased):,} removed")
