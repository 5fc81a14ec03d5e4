"""agentmem mine-skills"""

from agentmem_cli.building import run_job
from agentmem_cli.options import Output, with_groups
from agentmem_compilers.workflows.mining.job import MineSkills

EXAMPLE = (
    "agentmem mine-skills tasks.jsonl --out mined\n"
    "agentmem mine-skills tasks.jsonl --out mined --writer big-model --base-url http://localhost:8000/v1"
)
USUAL = ("--out", "--single", "--attempts", "--writer", "--model")


@with_groups
def command(*, build: MineSkills, output: Output) -> None:
    """Write skills from solved and failed attempts, and keep those that help on held-out tasks."""
    run_job(build, output)
