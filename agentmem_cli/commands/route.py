"""agentmem route"""

from agentmem_cli.building import run_job
from agentmem_cli.options import Output, with_groups
from agentmem_compilers.facts.routing.job import Route

EXAMPLE = "agentmem route facts.jsonl --out facts\nagentmem route chats.jsonl --out memories --scope ana"
USUAL = ("--out", "--scope", "--keep-all", "--model", "--retain")


@with_groups
def command(*, build: Route, output: Output) -> None:
    """Add facts and conversations to a store, keeping searchable only the facts that the model lacks."""
    run_job(build, output)
