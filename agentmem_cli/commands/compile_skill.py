"""agentmem compile-skill"""

from agentmem_cli.building import run_job
from agentmem_cli.options import Output, with_groups
from agentmem_compilers.skill.job import CompileSkill

EXAMPLE = (
    "agentmem compile-skill skills/ --out lib --min-fidelity 0.6\n"
    "agentmem compile-skill --system-file prompt.txt --tools tools.json --examples logs/ --out lib"
)
USUAL = ("--out", "--system-file", "--tools", "--examples", "--prompts", "--min-fidelity", "--model")


@with_groups
def command(*, build: CompileSkill, output: Output) -> None:
    """Compile skills, or an agent's prompt and tools, into 9,600 bytes each."""
    run_job(build, output)
