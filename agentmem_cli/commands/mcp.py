"""agentmem mcp"""

from functools import wraps
from importlib.metadata import version
from typing import TYPE_CHECKING, Any

from agentmem_cli.console import Reporter
from agentmem_cli.options import Output
from agentmem_compilers.jobs.extras import require_extra
from agentmem_compilers.workflows.toolbox_options import ToolOptions
from agentmem_stores.errors import AgentmemError

if TYPE_CHECKING:
    from agentmem_compilers.workflows.toolbox import ToolFunction

EXAMPLE = "agentmem mcp --docs docs --facts facts --guidelines rules"
USUAL = ("--docs", "--facts", "--guidelines", "--read-only", "--scope")


def command(*, options: ToolOptions, output: Output) -> None:
    require_extra("mcp")
    from mcp.server import MCPServer
    from mcp.types import ToolAnnotations

    from agentmem_compilers.workflows.toolbox import open_toolbox

    with Reporter(output.quiet, bars=False) as reporter, open_toolbox(options, reporter) as toolbox:
        server = MCPServer("agentmem", version=version("agentmem-cli"), log_level="WARNING")
        for effect, tools in (("reads", toolbox.reading), ("adds", toolbox.writing), ("erases", toolbox.erasing)):
            hints = ToolAnnotations(
                read_only_hint=effect == "reads", destructive_hint=effect == "erases", open_world_hint=False
            )
            for tool in tools:
                server.add_tool(_in_turn(tool), annotations=hints)
        server.run()


def _in_turn(tool: "ToolFunction") -> Any:
    """The SDK gives a plain function a thread of its own; as coroutines, calls take turns at the models."""
    from mcp.server.mcpserver.exceptions import ToolError

    @wraps(tool)
    async def call(**arguments: Any) -> dict[str, Any]:
        try:
            return tool(**arguments)
        except (AgentmemError, OSError) as error:
            raise ToolError(str(error)) from error

    return call
