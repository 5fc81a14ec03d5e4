"""agentmem mcp"""

from dataclasses import replace
from functools import wraps
from importlib.metadata import version
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from agentmem_cli.console import Reporter
from agentmem_cli.options import Common, Reranker, flag, with_groups
from agentmem_compilers.guidelines.settings import DeliveryOptions
from agentmem_compilers.jobs.extras import require_extra
from agentmem_compilers.jobs.options import ViewOptions
from agentmem_stores.errors import AgentmemError

if TYPE_CHECKING:
    from agentmem_compilers.workflows.toolbox import Tool

EXAMPLE = "agentmem mcp --docs docs --facts facts --guidelines rules"
USUAL = ("--docs", "--facts", "--guidelines", "--read-only", "--scope")


@with_groups
def command(
    *,
    docs: Annotated[Path | None, flag("--docs", "Document store to search.")] = None,
    facts: Annotated[Path | None, flag("--facts", "Facts and conversations to recall, add to and forget.")] = None,
    guidelines: Annotated[
        Path | None, flag("--guidelines", "Guideline store to read, add runs to and vote in.")
    ] = None,
    romem: Annotated[Path | None, flag("--romem", "Operators that write and read --bank.")] = None,
    bank: Annotated[Path | None, flag("--bank", "Bank of notes shared between models.")] = None,
    read_only: Annotated[bool, flag("--read-only", "Offer no tool that writes.")] = False,
    hold: Annotated[bool, flag("--hold", "Keep new guidelines back until they are reviewed.")] = False,
    reranker: Reranker = None,
    viewing: ViewOptions,
    delivering: DeliveryOptions,
    common: Common,
) -> None:
    """Offer stores as tools to an MCP client, over stdin and stdout."""
    require_extra("mcp")
    from mcp.server import MCPServer
    from mcp.types import ToolAnnotations

    from agentmem_compilers.workflows.toolbox import ToolSettings, open_toolbox

    settings = ToolSettings(
        docs=docs,
        facts=facts,
        guidelines=guidelines,
        romem=romem,
        bank=bank,
        read_only=read_only,
        hold=hold,
        view=viewing.view,
        delivery=delivering.delivery(),
        models=replace(common.models, reranker=reranker),
    )
    with Reporter(common.quiet, bars=False) as reporter, open_toolbox(settings, reporter) as toolbox:
        server = MCPServer("agentmem", version=version("agentmem-cli"), log_level="WARNING")
        for effect, tools in (("reads", toolbox.reading), ("adds", toolbox.writing), ("erases", toolbox.erasing)):
            hints = ToolAnnotations(
                read_only_hint=effect == "reads", destructive_hint=effect == "erases", open_world_hint=False
            )
            for tool in tools:
                server.add_tool(_in_turn(tool), annotations=hints)
        server.run()


def _in_turn(tool: "Tool") -> Any:
    """The SDK gives a plain function a thread of its own; as coroutines, calls take turns at the models."""
    from mcp.server.mcpserver.exceptions import ToolError

    @wraps(tool)
    async def call(**arguments: Any) -> dict[str, Any]:
        try:
            return tool(**arguments)
        except (AgentmemError, OSError) as error:
            raise ToolError(str(error)) from error

    return call
