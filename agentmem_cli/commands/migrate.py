"""agentmem migrate"""

from pathlib import Path
from typing import Annotated

from typer import Argument

from agentmem_cli.console import Reporter
from agentmem_cli.fact_options import RoutingFlags, show_routed
from agentmem_cli.options import Common, with_groups

EXAMPLE = "agentmem migrate facts --model Qwen/Qwen3-8B"


@with_groups
def command(*, store: Annotated[Path, Argument(help="A fact store.")], routing: RoutingFlags, common: Common) -> None:
    """Move a fact store to --model, by routing its whole ledger again."""
    from agentmem_compilers.lifecycle.route import migrate

    with Reporter(common.quiet) as reporter:
        show_routed(migrate(store, common.models(), routing.settings(common), reporter), store, common, reporter)
