"""agentmem migrate"""

from agentmem_cli.console import Reporter, emit, emit_json
from agentmem_cli.options import Output
from agentmem_compilers.facts.routing.options import Migrate

EXAMPLE = "agentmem migrate facts --model Qwen/Qwen3-8B"
USUAL = ("--model", "--retain")


def command(*, job: Migrate, output: Output) -> None:
    from agentmem_compilers.facts.routing.build import migrate

    with Reporter(output.quiet) as reporter:
        result = migrate(job, reporter)
    if output.json:
        emit_json(result.record())
    else:
        emit("\n".join(result.summary(job.target)))
