"""agentmem rollback"""

from pathlib import Path
from typing import Annotated

from agentmem_cli.console import Reporter, emit, emit_json
from agentmem_cli.options import Common
from agentmem_compilers.jobs.flags import Flag
from agentmem_compilers.progress import Note
from agentmem_stores.errors import InputError

EXAMPLE = "agentmem rollback facts\nagentmem rollback lib --skill parcels"


def command(
    *,
    store: Annotated[Path, Flag("A fact store or a skill library.", is_argument=True)],
    skill: Annotated[str | None, Flag("Which skill, if several have an earlier version.", "NAME")] = None,
    common: Common,
) -> None:
    from agentmem_stores.skill_library import is_library

    if is_library(store):
        _roll_back_skill(store, skill, common)
    elif skill:
        raise InputError(f"--skill needs a skill library, which {store} is not")
    else:
        _roll_back_facts(store, common)


def _roll_back_skill(library: Path, skill: str | None, common: Common) -> None:
    from agentmem_stores.skill_versions import roll_back

    result = roll_back(library, skill)
    if common.json:
        emit_json(vars(result))
    else:
        emit(f"{library}: {result.skill} is back at version {result.version}; {result.earlier} earlier one(s) remain")


def _roll_back_facts(store: Path, common: Common) -> None:
    from agentmem_stores.facts.rounds import rollback

    reporter = Reporter(common.quiet)
    result = rollback(store, lambda: reporter(Note(f"waiting for a consolidation of {store} to end")))
    if result.skipped:
        versions = ", ".join(map(str, result.skipped))
        reporter(Note(f"went past version(s) {versions}: not kept, damaged, or holding a forgotten fact", True))
    if common.json:
        emit_json(vars(result))
    else:
        version = result.version or "0, the base model"
        emit(f"{store}: version {version}; {result.stored:,} stored")
