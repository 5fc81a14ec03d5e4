"""agentmem build-memorilla"""

from agentmem_cli.building import run_job
from agentmem_cli.options import Output, with_groups
from agentmem_compilers.memorilla.job import BuildMemorilla

EXAMPLE = (
    "agentmem build-memorilla docs --out module.safetensors --qa questions.jsonl\n"
    "agentmem build-memorilla --env games --out player.safetensors\n"
    "agentmem build-memorilla docs --out module.safetensors --from memorilla/Memorilla-Qwen3-8B/stage3"
    " --model Qwen/Qwen3-8B"
)
USUAL = ("--out", "--qa", "--from", "--min-gain", "--model")


@with_groups
def command(*, build: BuildMemorilla, output: Output) -> None:
    """Train or import a module that reads documents as soft tokens."""
    run_job(build, output)
