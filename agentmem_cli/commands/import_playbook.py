"""agentmem import-playbook"""

from agentmem_cli.console import Reporter, emit, emit_json
from agentmem_cli.options import Output
from agentmem_compilers.guidelines.job import waiting_for_review
from agentmem_compilers.guidelines.options import ImportPlaybook

EXAMPLE = "agentmem import-playbook playbook.txt --out rules"


def command(*, job: ImportPlaybook, output: Output) -> None:
    from agentmem_compilers.guidelines.editing import import_playbook

    with Reporter(output.quiet) as reporter:
        result = import_playbook(job, reporter)
    if output.json:
        emit_json(vars(result))
    else:
        bullets = f"{result.added:,} added, {result.known:,} known already"
        emit(f"{job.out}: {result.guidelines:,} guidelines; {bullets}{waiting_for_review(result.held)}")
