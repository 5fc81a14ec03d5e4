"""agentmem route"""

from agentmem.facts import Route
from agentmem_cli.building import run_build
from agentmem_cli.options import Output, with_groups
from agentmem_cli.routing import show_routed

EXAMPLE = "agentmem route facts.jsonl --out facts\nagentmem route chats.jsonl --out memories --scope ana"
USUAL = ("--out", "--scope", "--keep-all", "--model", "--retain")


@with_groups
def command(*, build: Route, output: Output) -> None:
    """Add facts and conversations to a store, keeping searchable only the facts that the model lacks."""
    run_build(build, output, lambda result: show_routed(result, build.target, output))
