"""agentmem forget"""

from pathlib import Path
from typing import Annotated

from typer import Argument

from agentmem_cli.console import Reporter, emit, emit_json
from agentmem_cli.options import Common, flag, with_groups
from agentmem_compilers.jobs.flags import valid_text
from agentmem_compilers.progress import Note
from agentmem_stores.errors import InputError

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
    from agentmem_compilers.guidelines.retraction import retract
    from agentmem_stores.collection.database import store_kind
    from agentmem_stores.collection.writing import forget
    from agentmem_stores.facts import KIND as FACT_STORE
    from agentmem_stores.guidelines.database import is_guideline_store

    named = [valid_text(id, "an id") for id in ids or ()]
    more: dict[str, list[str]] = {}
    if store_kind(store) == FACT_STORE:
        more = _forget_facts(store, named, scope and valid_text(scope, "--scope"), Reporter(common.quiet))
        erased = more["ids"]
    elif not is_guideline_store(store):
        erased = forget(store, named, scope and valid_text(scope, "--scope"))
    elif scope is not None:
        raise InputError(f"{store} is a guideline store, which has no scopes; name the logs to retract")
    else:
        erased = retract(store, named, common.encoding)
        Reporter(common.quiet)(Note("remove the logs too, or the next build that is given them learns them again"))
    if common.json:
        emit_json({"removed": len(erased), "ids": erased, **more})
    else:
        emit(f"{store}: {len(erased):,} removed")


def _forget_facts(store: Path, ids: list[str], scope: str | None, reporter: Reporter) -> dict[str, list[str]]:
    from agentmem_stores.facts.forgetting import forget_facts

    result = forget_facts(store, ids, scope)
    if result.in_weights:
        held = ", ".join(result.in_weights)
        effect = f"its other facts are searchable until `agentmem consolidate {store}` trains them in again"
        reporter(Note(f"deleted the adapter that was trained on {held}; {effect}"))
    if result.revived:
        reporter(Note(f"what was erased had superseded {', '.join(result.revived)}, which now holds again", True))
    return vars(result)
