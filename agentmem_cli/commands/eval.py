"""agentmem eval"""

from agentmem_cli.console import Reporter, emit, emit_json, emit_table
from agentmem_cli.options import Output
from agentmem_compilers.workflows.evaluating.job import Evaluate, Scores

EXAMPLE = "agentmem eval --input tests.jsonl --skills lib --min-gain 0.3 --max-loss 0.1"
USUAL = ("--input", "--skills", "--docs", "--facts", "--guidelines", "--min-gain", "--max-loss", "--report")


def command(*, evaluation: Evaluate, output: Output) -> None:
    from agentmem_compilers.workflows.evaluating.run import run_evaluation

    with Reporter(output.quiet) as reporter:
        run_evaluation(evaluation, reporter, lambda scores: emit_json(scores.record) if output.json else _show(scores))


def _show(scores: Scores) -> None:
    for place, table in enumerate(scores.tables):
        if place:
            emit("")
        emit_table(table.header, table.rows)
