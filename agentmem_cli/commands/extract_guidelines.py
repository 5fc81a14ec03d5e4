"""agentmem extract-guidelines"""

from agentmem_cli.building import run_job
from agentmem_cli.options import Output, with_groups
from agentmem_compilers.guidelines.job import ExtractGuidelines

EXAMPLE = (
    "agentmem extract-guidelines logs/ --out rules --no-model\n"
    "agentmem extract-guidelines logs/ --out rules --model qwen3 --base-url http://localhost:8000/v1 --max-calls 200"
)
USUAL = ("--out", "--no-model", "--outcomes", "--model", "--base-url", "--dry-run")


@with_groups
def command(*, build: ExtractGuidelines, output: Output) -> None:
    """Learn guidelines from the logs that an agent already writes."""
    run_job(build, output)
