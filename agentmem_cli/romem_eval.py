"""agentmem eval --romem"""

import json
from dataclasses import replace
from pathlib import Path
from typing import Any

from agentmem_cli.console import Reporter, emit, emit_json, emit_table
from agentmem_cli.inputs import read_input
from agentmem_cli.options import Common
from agentmem_cli.pooling import Pooling
from agentmem_compilers.models.hub import find_artifact
from agentmem_compilers.romem.evaluation import evaluate_romem
from agentmem_compilers.workflows.evaluate import failed_gates, questions_hash, read_baseline
from agentmem_compilers.workflows.html_report import Table, html_page
from agentmem_compilers.workflows.report import literal, markdown_table
from agentmem_stores.sources.kinds import TASK, PoolModel
from agentmem_stores.sources.questions import Question


def score_romem(
    operators: Path,
    input: Path,
    gates: tuple[float | None, float | None, Path | None],
    judge: str | None,
    baselines: bool,
    batch_size: int,
    pooling: Pooling,
    common: Common,
) -> tuple[list[str], str, str, str]:
    """Print the scores. Returns the gates that failed, and the report as JSON, Markdown and HTML."""
    with Reporter(common.quiet) as reporter:
        members, records = pooling.members(common, reporter), read_input(input, TASK, common, reporter)
        questions = [replace(Question.of(task.question), answers=task.answers) for task in records.items]
        earlier = read_baseline(gates[2], questions) if gates[2] else None
        listed = {own.id: own for own in members}
        evaluation = evaluate_romem(
            find_artifact(operators, reporter),
            records.items,
            members,
            pooling.settings(batch_size),
            (replace(common, base_url=None) if judge else common).models(),
            reporter,
            judge=listed.get(judge) or PoolModel(judge, None, common.base_url, {}) if judge else None,
            baselines=baselines,
        )
    summary = evaluation.summary()
    failed = failed_gates({name: own["score"] for name, own in summary["conditions"].items()}, *gates[:2], earlier)
    summary |= {"questions_hash": questions_hash(questions), "unavailable": [], "failed_gates": failed}
    tables = _tables(summary)
    if common.json:
        emit_json(summary | {"skipped": records.skipped})
    for table in () if common.json else tables:
        emit_table(*table)
        emit("")
    answers = {name: [own.record() for own in outcomes] for name, outcomes in evaluation.conditions.items()}
    parts = [markdown_table([*map(literal, header)], [[*map(literal, row)] for row in rows]) for header, rows in tables]
    parts = ["# Evaluation", f"{summary['questions']} tasks.", *parts, *(f"**Gate failed:** {own}" for own in failed)]
    as_json = json.dumps(summary | {"answers": answers}, indent=2)
    return failed, as_json, "\n\n".join(parts) + "\n", html_page(summary, failed, tables, {})


def _tables(summary: dict[str, Any]) -> list[Table]:
    conditions, memory = summary["conditions"], summary["conditions"]["memory"]
    header = ["F1", "gain over text", "exact", "contains", "judged", "prompt tokens"]

    def cells(own: dict[str, Any]) -> list[str]:
        rates = ("-" if own[key] is None else f"{own[key]:.2f}" for key in ("exact", "contains", "judged"))
        gain = "{:+.3f} ({:+.3f} to {:+.3f})".format(own["gain"], *own["gain_interval"])
        return [f"{own['score']:.3f}", gain, *rates, f"{own['tokens']:.0f}"]

    return [
        (["condition", *header], [[name, *cells(own)] for name, own in conditions.items()]),
        (["memory, by reader", *header], [[id, *cells(own)] for id, own in memory["readers"].items()]),
        (["writer", "reader", *header], [[own["writer"], own["reader"], *cells(own)] for own in memory["pairs"]]),
    ]
