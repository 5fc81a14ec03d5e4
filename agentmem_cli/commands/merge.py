"""agentmem merge"""

from agentmem_cli.building import run_job
from agentmem_cli.options import Output, with_groups
from agentmem_compilers.workflows.merge import Merge

EXAMPLE = "agentmem merge shard-1 shard-2 shard-3 --out docs"


@with_groups
def command(*, build: Merge, output: Output) -> None:
    """Join stores that separate jobs built, in any order, with no model."""
    run_job(build, output)
