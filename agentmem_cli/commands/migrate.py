"""agentmem migrate"""

from pathlib import Path
from typing import Annotated

from typer import Argument

from agentmem.facts import report_routing
from agentmem_cli.console import Reporter
from agentmem_cli.options import Common, with_groups
from agentmem_cli.routing import show_routed
from agentmem_compilers.facts.settings import RoutingOptions

EXAMPLE = "agentmem migrate facts --model Qwen/Qwen3-8B"
USUAL = ("--model", "--retain")


@with_groups
def command(*, store: Annotated[Path, Argument(help="A fact store.")], routing: RoutingOptions, common: Common) -> None:
    """Move a fact store to another model, by routing its whole ledger again."""
    from agentmem_compilers.facts.route import migrate

    with Reporter(common.quiet) as reporter:
        result = migrate(store, common.models, routing.routing(common.seed), reporter)
        report_routing(result, store, reporter)
        show_routed(result, store, common)
