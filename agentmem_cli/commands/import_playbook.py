"""agentmem import-playbook"""

from agentmem_cli.console import Reporter, emit, emit_json
from agentmem_cli.options import Output
from agentmem_compilers.guidelines.job import ImportPlaybook

EXAMPLE = "agentmem import-playbook playbook.txt --out rules"


def command(*, job: ImportPlaybook, output: Output) -> None:
    from agentmem_compilers.guidelines.editing import import_playbook

    with Reporter(output.quiet) as reporter:
        result = import_playbook(job, reporter)
    if output.json:
        emit_json(vars(result))
    else:
        emit(job.summary(result))
