"""agentmem evolve"""

from agentmem_cli.building import run_job
from agentmem_cli.options import Output, with_groups
from agentmem_compilers.guidelines.job import Evolve

EXAMPLE = (
    'agentmem evolve tasks.jsonl --out rules\nagentmem evolve tasks.jsonl --out rules --generator "python agent.py"'
)
USUAL = ("--out", "--generator", "--epochs", "--model")


@with_groups
def command(*, build: Evolve, output: Output) -> None:
    """Improve guidelines by attempting tasks: generate, reflect, curate."""
    run_job(build, output)
