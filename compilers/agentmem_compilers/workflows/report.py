from agentmem_compilers.workflows.evaluating.report import agent_report
from agentmem_compilers.workflows.evaluating.report import markdown_table as markdown_table  # MOVED


def full_record(evaluation, _):  # type: ignore[no-untyped-def]
    return agent_report(evaluation).record()
