"""agentmem feedback"""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

from agentmem_cli.console import emit, emit_json
from agentmem_cli.options import Common
from agentmem_compilers.jobs.flags import Flag
from agentmem_stores.errors import InputError

EXAMPLE = "agentmem feedback rules g-5d1f0c9a72be --helpful --run nightly-412"


@dataclass(frozen=True, kw_only=True)
class Feedback(Common):
    store: Annotated[Path, Flag("A guideline store.", is_argument=True)]
    ids: Annotated[list[str], Flag("As `deliver --json` lists them.", "ID...", is_argument=True)]
    helpful: Annotated[bool, Flag("They helped.")] = False
    harmful: Annotated[bool, Flag("They did harm.")] = False
    run: Annotated[str | None, Flag("Names the occasion, so that a repeated job votes once.", "NAME")] = None


def command(*, job: Feedback) -> None:
    from agentmem_stores.guidelines.playbook import give_feedback

    if job.helpful == job.harmful:
        raise InputError("give either --helpful or --harmful")
    voted = give_feedback(job.store, job.ids, helpful=job.helpful, run=job.run)
    if job.json:
        emit_json({"guidelines": [guideline.votes_record() for guideline in voted]})
        return
    for guideline in voted:
        fate = "; no longer delivered" if guideline.is_harmful else ""
        emit(f"{guideline.id}: helpful {guideline.helpful}, harmful {guideline.harmful}{fate}")
