"""agentmem rollback"""

from pathlib import Path
from typing import Annotated

from typer import Argument

from agentmem_cli.console import Reporter, emit, emit_json
from agentmem_cli.options import Common, with_groups
from agentmem_compilers.progress import Note

EXAMPLE = "agentmem rollback facts"


@with_groups
def command(*, store: Annotated[Path, Argument(help="A fact store.")], common: Common) -> None:
    """Undo the last consolidation, keeping the facts routed since."""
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
