"""agentmem history"""

from pathlib import Path
from typing import Annotated

from typer import Argument

from agentmem_cli.console import emit_json, emit_table
from agentmem_cli.options import Common, flag, with_groups
from agentmem_compilers.jobs.flags import valid_text

EXAMPLE = 'agentmem history facts "refund window"'


@with_groups
def command(
    *,
    store: Annotated[Path, Argument(help="A fact store.")],
    about: Annotated[str, Argument(help="A fact's id, or words of it.")],
    scope: Annotated[str | None, flag("--scope", "Look in this scope too.", "NAME")] = None,
    common: Common,
) -> None:
    """Show a fact's versions, oldest first, and when each held."""
    from agentmem_stores.facts.reports import history

    versions = history(store, valid_text(about, "the fact"), scope and valid_text(scope, "--scope"))
    if common.json:
        emit_json({"history": versions})
        return
    columns = ("valid_from", "valid_until", "place", "id", "text")
    rows = [
        [" ".join((version[name] or "-").split()).removesuffix("T00:00:00+00:00") for name in columns]
        for version in versions
    ]
    emit_table(("from", "until", *columns[2:]), rows)
