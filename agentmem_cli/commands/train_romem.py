"""agentmem train-romem"""

from agentmem_cli.building import run_job
from agentmem_cli.options import Output, with_groups
from agentmem_compilers.romem.job import TrainRomem

EXAMPLE = "agentmem train-romem tasks.jsonl --pool pool.yaml --out operators.safetensors --max-minutes 120"
USUAL = ("--out", "--pool", "--rounds", "--max-minutes", "--dry-run", "--model")


@with_groups
def command(*, build: TrainRomem, output: Output) -> None:
    """Train the operators that carry notes from any model to any other."""
    run_job(build, output)
