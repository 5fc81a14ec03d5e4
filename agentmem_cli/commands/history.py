"""agentmem history"""

from pathlib import Path
from typing import Annotated

from agentmem_cli.console import emit_json, emit_table
from agentmem_cli.options import Common
from agentmem_compilers.jobs.flags import Flag, valid_scope, valid_text
from agentmem_stores.errors import InputError

EXAMPLE = 'agentmem history facts "refund window"\nagentmem history facts --scope ana > ana.json'


def command(
    *,
    store: Annotated[Path, Flag("A fact store.", is_argument=True)],
    about: Annotated[str | None, Flag("A fact's id, or words of it.", is_argument=True)] = None,
    scope: Annotated[str | None, Flag("Look in this scope too.", "NAME")] = None,
    common: Common,
) -> None:
    """With --scope and no fact, it prints all that is held of that scope, as JSON."""
    from agentmem_stores.facts.ledger import FactStore
    from agentmem_stores.facts.reports import all_about, history

    if about is None:
        if not (owner := valid_scope(scope)):
            raise InputError("give a fact's id or words of it, or --scope NAME for all that is held of that scope")
        with FactStore(store) as opened:
            emit_json(all_about(opened, store, owner))
        return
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
