"""agentmem history"""

from pathlib import Path
from typing import Annotated

from agentmem_cli.console import emit_json, emit_table
from agentmem_cli.options import Common
from agentmem_compilers.jobs.flags import Flag, valid_text

EXAMPLE = 'agentmem history facts "refund window"'


def command(
    *,
    store: Annotated[Path, Flag("A fact store.", is_argument=True)],
    about: Annotated[str, Flag("A fact's id, or words of it.", is_argument=True)],
    scope: Annotated[str | None, Flag("Look in this scope too.", "NAME")] = None,
    common: Common,
) -> None:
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
