"""agentmem eval"""

import json
from pathlib import Path
from typing import Annotated

from agentmem_cli.console import Reporter, emit_json, emit_table
from agentmem_cli.inputs import read_input
from agentmem_cli.options import Answering, Common, Delivering, Teaming, Viewing, flag, with_groups
from agentmem_cli.pooling import Pooling
from agentmem_compilers.models.settings import require_range
from agentmem_compilers.progress import Note
from agentmem_stores.errors import GateError, InputError
from agentmem_stores.sources.questions import SCORED_BESIDE_TOOLS, SCORED_QUESTION
from agentmem_stores.sources.text import STDIN

EXAMPLE = "agentmem eval --input tests.jsonl --skills lib --min-gain 0.3 --max-loss 0.1"


@with_groups
def command(
    *,
    input: Annotated[Path, flag("--input", "Question records with `answers`, `pattern`, `forbid` or calls.")],
    min_gain: Annotated[float | None, flag("--min-gain", "Exit 3 unless memory beats none and wrong by this.")] = None,
    max_loss: Annotated[float | None, flag("--max-loss", "Exit 3 if memory trails text or --baseline by more.")] = None,
    baseline: Annotated[Path | None, flag("--baseline", "An earlier result of eval --json.")] = None,
    report: Annotated[Path | None, flag("--report", "Write a report: .html, .json, or else Markdown.")] = None,
    controls_only: Annotated[bool, flag("--controls-only", "Leave out other modes and baselines.")] = False,
    no_steps_control: Annotated[
        bool, flag("--no-steps-control", "Also score a latent team with no latent steps.")
    ] = False,
    romem: Annotated[Path | None, flag("--romem", "Operators to score, on tasks and with --pool.")] = None,
    judge: Annotated[str | None, flag("--judge", "With --romem, a model that judges; at --base-url if given.")] = None,
    pooling: Pooling,
    answering: Answering,
    viewing: Viewing,
    delivering: Delivering,
    teaming: Teaming,
    common: Common,
) -> None:
    """Score a memory beside three controls: none, text and wrong."""
    from agentmem_compilers.agent.setup import open_agent
    from agentmem_compilers.workflows.evaluate import evaluate, read_baseline
    from agentmem_compilers.workflows.report import full_record, html_report, markdown_report, score_table

    require_range("--min-gain", min_gain, -1, 1)
    require_range("--max-loss", max_loss, -1, 1)
    if report and (report == STDIN or report.is_dir() or report.resolve() == input.resolve()):
        raise InputError(f"--report {report} must name a file of its own")
    if romem:
        from agentmem_cli.romem_eval import score_romem

        if answering.skills or answering.docs or answering.facts or answering.guidelines or teaming.team:
            raise InputError("--romem scores the pool's models on tasks, so it takes no other memory and no --team")
        gates, size = (min_gain, max_loss, baseline), answering.batch_size
        _finish(report, *score_romem(romem, input, gates, judge, not controls_only, size, pooling, common))
        return
    settings = answering.settings(common, viewing, delivering, teaming)
    with Reporter(common.quiet) as reporter:
        records = read_input(input, SCORED_BESIDE_TOOLS if answering.tools else SCORED_QUESTION, common, reporter)
        earlier = read_baseline(baseline, records.items) if baseline else None
        with open_agent(settings, reporter, records.items) as agent:
            evaluation = evaluate(
                agent, records.items, reporter, baselines=not controls_only, no_steps=no_steps_control
            )
        answers = evaluation.conditions["memory"].answers
        if answering.skills and (bare := sum("skill" not in answer.labels for answer in answers)):
            reporter(Note(f"no skill fits {bare} of {len(answers)} question(s); --skill NAME applies one anyway", True))
    failed = evaluation.failed_gates(min_gain, max_loss, earlier)
    if common.json:
        emit_json(evaluation.summary() | {"failed_gates": failed, "skipped": records.skipped})
    else:
        emit_table(*score_table(evaluation))
    as_json = json.dumps(full_record(evaluation, failed), indent=2)
    _finish(report, failed, as_json, markdown_report(evaluation, failed), html_report(evaluation, failed))


def _finish(report: Path | None, failed: list[str], as_json: str, as_markdown: str, as_html: str) -> None:
    if report:
        text = {".json": as_json, ".html": as_html, ".htm": as_html}.get(report.suffix.lower(), as_markdown)
        report.parent.mkdir(parents=True, exist_ok=True)
        report.write_text(text, "utf-8")  # in place: it may be a pipe, or a CI runner's own file
    if failed:
        raise GateError("; ".join(failed))
