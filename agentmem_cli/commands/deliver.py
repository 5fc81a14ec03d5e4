"""agentmem deliver"""

from agentmem_cli.console import Reporter, emit, emit_json
from agentmem_cli.options import Output
from agentmem_compilers.guidelines.job import Deliver

EXAMPLE = 'agentmem deliver rules "Change my flight to Friday" --budget 200'
USUAL = ("--budget", "--repo")


def command(*, job: Deliver, output: Output) -> None:
    """Tokens are those of --model if it is a local one, and otherwise an estimate that errs high."""
    with Reporter(output.quiet) as reporter:
        (delivered,) = job.run(reporter)
    if output.json:
        emit_json(delivered.record())
    elif delivered.text:
        emit(delivered.text)
