"""agentmem feedback"""

from pathlib import Path
from typing import Annotated

from typer import Argument

from agentmem_cli.console import emit, emit_json
from agentmem_cli.options import Common, flag, with_groups
from agentmem_stores.errors import InputError

EXAMPLE = "agentmem feedback rules g-5d1f0c9a72be --helpful --run nightly-412"


@with_groups
def command(
    *,
    store: Annotated[Path, Argument(help="A guideline store.")],
    ids: Annotated[list[str], Argument(metavar="ID...", help="As `deliver --json` lists them.")],
    helpful: Annotated[bool, flag("--helpful", "They helped.")] = False,
    harmful: Annotated[bool, flag("--harmful", "They did harm.")] = False,
    run: Annotated[str | None, flag("--run", "Names the occasion, so that a repeated job votes once.", "NAME")] = None,
    common: Common,
) -> None:
    """Count guidelines as helpful or harmful."""
    from agentmem_stores.guidelines.playbook import give_feedback

    if helpful == harmful:
        raise InputError("give either --helpful or --harmful")
    voted = give_feedback(store, ids, helpful=helpful, run=run)
    if common.json:
        emit_json(
            {
                "guidelines": [
                    {"id": guideline.id, "helpful": guideline.helpful, "harmful": guideline.harmful}
                    for guideline in voted
                ]
            }
        )
    for guideline in () if common.json else voted:
        emit(
            f"{guideline.id}: helpful {guideline.helpful}, harmful {guideline.harmful}"
            + "; no longer delivered" * guideline.is_harmful
        )
