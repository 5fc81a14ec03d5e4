"""agentmem rollback"""

from pathlib import Path
from typing import Annotated

from agentmem_cli.console import Reporter, emit, emit_json
from agentmem_cli.options import Common
from agentmem_compilers.jobs.flags import Flag
from agentmem_compilers.progress import Note

EXAMPLE = "agentmem rollback facts"


def command(*, store: Annotated[Path, Flag("A fact store.", is_argument=True)], common: Common) -> None:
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
