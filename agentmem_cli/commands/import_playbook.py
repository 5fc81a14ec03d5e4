"""agentmem import-playbook"""

from agentmem_cli.console import Reporter, emit, emit_json
from agentmem_cli.options import Output, with_groups
from agentmem_compilers.guidelines.job import ImportPlaybook

EXAMPLE = "agentmem import-playbook playbook.txt --out rules"


@with_groups
def command(*, job: ImportPlaybook, output: Output) -> None:
    """Add an ACE playbook's bullets, with their counters, to a guideline store."""
    from agentmem_compilers.guidelines.editing import import_playbook

    with Reporter(output.quiet) as reporter:
        result = import_playbook(job, reporter)
    if output.json:
        emit_json(vars(result))
    else:
        emit(job.summary(result))
