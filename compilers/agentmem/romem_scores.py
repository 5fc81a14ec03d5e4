"""`agentmem.evaluate` for RoMem's operators, which a pool of models reads in place of one agent."""

import json
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from agentmem.scores import Scores, Table
from agentmem_compilers.jobs.flags import as_name
from agentmem_compilers.models.hub import find_artifact
from agentmem_compilers.progress import Progress
from agentmem_compilers.romem.evaluation import evaluate_romem
from agentmem_compilers.workflows.evaluate import failed_gates, questions_hash, read_baseline
from agentmem_compilers.workflows.html_report import html_page
from agentmem_compilers.workflows.report import (
    answered_tasks,
    literal,
    markdown_heading,
    markdown_table,
    without_folders,
)
from agentmem_stores.errors import InputError
from agentmem_stores.sources.kinds import TASK, PoolModel
from agentmem_stores.sources.questions import Question
from agentmem_stores.sources.text import display_name

if TYPE_CHECKING:
    from agentmem.evaluation import Evaluate


def score_operators(options: "Evaluate", operators: Path, progress: Progress) -> Scores:
    if options.skills or options.docs or options.facts or options.guidelines or options.team:
        raise InputError("--romem scores the pool's models on tasks, so it takes no other memory and no --team")
    pool, tasks = options.pool_models(options, progress), options.read(options.input, TASK, progress)
    questions = [replace(Question.of(task.question), answers=task.answers) for task in tasks.items]
    earlier = read_baseline(Path(options.baseline), questions) if options.baseline else None
    judge, pool_by_id = as_name(options.judge), {model.id: model for model in pool}
    evaluation = evaluate_romem(
        find_artifact(operators, progress),
        tasks.items,
        pool,
        options.pool_settings(options.batch_size),
        (replace(options, base_url=None) if judge else options).models,
        progress,
        judge=pool_by_id.get(judge) or PoolModel(judge, None, options.base_url, {}) if judge else None,
        baselines=not options.controls_only,
    )
    summary = evaluation.summary()
    scores = {name: figures["score"] for name, figures in summary["conditions"].items()}
    failed = failed_gates(scores, options.min_gain, options.max_loss, earlier)
    summary |= {"questions_hash": questions_hash(questions), "unavailable": [], "failed_gates": failed}
    files = {"Operators": operators, "Tasks": display_name(Path(options.input))}
    subject = {"Models": ", ".join(pool_by_id)} | {label: without_folders(name) for label, name in files.items()}
    answers = {name: [outcome.record() for outcome in outcomes] for name, outcomes in evaluation.conditions.items()}
    tables = _tables(summary)
    parts = [markdown_heading(subject), f"{summary['questions']} tasks."]
    parts += [markdown_table([*map(literal, head)], [[*map(literal, row)] for row in rows]) for head, rows in tables]
    reports = {
        "json": lambda: json.dumps(summary | {"answers": answers}, indent=2),
        "markdown": lambda: "\n\n".join([*parts, *(f"**Gate failed:** {gate}" for gate in failed)]) + "\n",
        "html": lambda: html_page(summary, failed, tables, {}, subject=subject, answered=answered_tasks(evaluation)),
    }
    return Scores(summary | {"skipped": tasks.skipped}, tables, reports)


def _tables(summary: dict[str, Any]) -> list[Table]:
    conditions, memory = summary["conditions"], summary["conditions"]["memory"]
    header = ["F1", "gain over text", "exact", "contains", "judged", "prompt tokens"]

    def cells(figures: dict[str, Any]) -> list[str]:
        rates = ("-" if figures[key] is None else f"{figures[key]:.2f}" for key in ("exact", "contains", "judged"))
        gain = "{:+.3f} ({:+.3f} to {:+.3f})".format(figures["gain"], *figures["gain_interval"])
        return [f"{figures['score']:.3f}", gain, *rates, f"{figures['tokens']:.0f}"]

    return [
        (["condition", *header], [[name, *cells(figures)] for name, figures in conditions.items()]),
        (["memory, by reader", *header], [[id, *cells(figures)] for id, figures in memory["readers"].items()]),
        (["writer", "reader", *header], [[pair["writer"], pair["reader"], *cells(pair)] for pair in memory["pairs"]]),
    ]
