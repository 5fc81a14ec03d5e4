"""agentmem consolidate"""

from typing import TYPE_CHECKING

from agentmem.facts import Consolidate
from agentmem_cli.building import run_build
from agentmem_cli.console import emit, emit_json
from agentmem_cli.options import Output, with_groups

if TYPE_CHECKING:
    from agentmem_compilers.facts.consolidate import ConsolidateResult

EXAMPLE = "agentmem consolidate facts --general prompts.txt"
USUAL = ("--general", "--max-harm", "--check")


@with_groups
def command(*, build: Consolidate, output: Output) -> None:
    """Train the stored facts into a LoRA adapter, and evict those that it learns."""

    def show(result: "ConsolidateResult") -> None:
        if output.json:
            emit_json(vars(result))
        else:
            emit(
                f"{build.store}: version {result.version}: {result.trained:,} trained, {result.evicted:,} evicted, "
                f"{result.restored:,} restored; {result.stored:,} stored, of {result.ledger:,} in the ledger"
            )

    run_build(build, output, show)
