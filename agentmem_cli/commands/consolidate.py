"""agentmem consolidate"""

from agentmem_cli.building import run_job
from agentmem_cli.options import Output, with_groups
from agentmem_compilers.facts.consolidation.job import Consolidate

EXAMPLE = "agentmem consolidate facts --general prompts.txt"
USUAL = ("--general", "--max-harm", "--check")


@with_groups
def command(*, build: Consolidate, output: Output) -> None:
    """Train the stored facts into a LoRA adapter, and evict those that it learns."""
    run_job(build, output)
