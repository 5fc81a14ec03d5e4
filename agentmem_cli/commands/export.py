"""agentmem export"""

from agentmem_cli.building import run_job
from agentmem_cli.options import Output, with_groups
from agentmem_compilers.workflows.exporting.job import Export

EXAMPLE = (
    "agentmem export lib --skill support --format gguf --out support.gguf\n"
    "agentmem export facts --format peft --out adapter\n"
    "agentmem export rules --format markdown --out AGENTS.md --repo ."
)
USUAL = ("--format", "--out", "--skill", "--repo", "--check")


@with_groups
def command(*, build: Export, output: Output) -> None:
    """Write a skill or a fact store as an adapter, or guidelines as text."""
    run_job(build, output)
