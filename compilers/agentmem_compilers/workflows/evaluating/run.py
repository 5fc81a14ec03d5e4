"""A run of `eval`: scoring an agent's memories or RoMem's operators, the gates, and writing the report."""

import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from agentmem_compilers.agent.setup import open_agent
from agentmem_compilers.jobs.flags import as_name, as_path, as_texts
from agentmem_compilers.models.hub import find_artifact
from agentmem_compilers.models.request import DEFAULT_SYSTEM
from agentmem_compilers.progress import Note, Progress
from agentmem_compilers.romem.pool import read_pool
from agentmem_compilers.romem.scoring import evaluate_romem
from agentmem_compilers.workflows.evaluating.controls import evaluate, questions_hash
from agentmem_compilers.workflows.evaluating.job import Evaluate, Scores
from agentmem_compilers.workflows.evaluating.report import Report, agent_report, romem_report
from agentmem_stores.errors import InputError, ScoreError
from agentmem_stores.sources.kinds import TASK, PoolModel
from agentmem_stores.sources.questions import SCORED_BESIDE_TOOLS, SCORED_QUESTION, Question
from agentmem_stores.sources.text import STDIN, display_name, read_text

_REPORT_FORMATS = {".json": "json", ".html": "html", ".htm": "html"}
_ROUNDING = 1e-9  # a gain of exactly the bound must pass, whatever the floats' error


def run_evaluation(job: Evaluate, progress: Progress, show: Callable[[Scores], None] = lambda _: None) -> Scores:
    """`show` gets the scores, and the report is written, even if a gate fails."""
    report = as_path(job.report)
    if report and (report == STDIN or report.is_dir() or report.resolve() == Path(job.input).resolve()):
        raise InputError(f"--report {report} must name a file of its own")
    scores = _score_operators(job, Path(job.romem), progress) if job.romem else _score_memories(job, progress)
    show(scores)
    if report:
        report.parent.mkdir(parents=True, exist_ok=True)
        # It is written in place, since it may be a pipe or a CI runner's own file.
        report.write_text(scores.reports[_REPORT_FORMATS.get(report.suffix.lower(), "markdown")](), "utf-8")
    if scores.failed_gates:
        raise ScoreError("; ".join(scores.failed_gates), scores)
    return scores


def _score_memories(job: Evaluate, progress: Progress) -> Scores:
    questions = job.read(job.input, SCORED_BESIDE_TOOLS if job.tools else SCORED_QUESTION, progress)
    baseline = _read_baseline(Path(job.baseline), questions.items) if job.baseline else None
    with open_agent(job, progress, questions.items) as agent:
        evaluation = evaluate(
            agent, questions.items, progress, baselines=not job.controls_only, no_steps=job.no_steps_control
        )
    answers = evaluation.conditions["memory"].answers
    if job.skills and (bare := sum("skill" not in answer.labels for answer in answers)):
        progress(Note(f"no skill fits {bare} of {len(answers)} question(s); --skill NAME applies one anyway", True))
    report = replace(agent_report(evaluation), subject=_subject(job, agent.model_name))
    return _gated(report, job, baseline, questions.skipped)


def _score_operators(job: Evaluate, operators: Path, progress: Progress) -> Scores:
    """A pool of models reads the tasks, in place of one agent."""
    if job.usages() or job.team:
        raise InputError("--romem scores the pool's models on tasks, so it takes no other memory and no --team")
    members = read_pool(job, progress)
    tasks = job.read(job.input, TASK, progress)
    questions = [replace(Question.of(task.question), answers=task.answers) for task in tasks.items]
    baseline = _read_baseline(Path(job.baseline), questions) if job.baseline else None
    judge, by_id = None, {member.id: member for member in members}
    if name := as_name(job.judge):
        judge = by_id.get(name) or PoolModel(name, None, job.base_url, {})
        job = replace(job, base_url=None)  # that server is the judge's, and not the operators'
    found = find_artifact(operators, progress)
    evaluation = evaluate_romem(
        found, tasks.items, members, job, progress, judge=judge, baselines=not job.controls_only
    )
    subject = {
        "Models": ", ".join(by_id),
        "Operators": _without_folders(operators),
        "Tasks": _without_folders(display_name(Path(job.input))),
    }
    report = replace(romem_report(evaluation, questions_hash(questions)), subject=subject)
    return _gated(report, job, baseline, tasks.skipped)


def _gated(report: Report, job: Evaluate, baseline: float | None, skipped: list[str]) -> Scores:
    scores = {name: figures["score"] for name, figures in report.summary["conditions"].items()}
    failed = _failed_gates(scores, job.min_gain, job.max_loss, baseline)
    report = replace(report, failed_gates=failed)
    texts = {"json": lambda: json.dumps(report.record(), indent=2), "markdown": report.markdown, "html": report.html}
    return Scores(report.summary | {"failed_gates": failed, "skipped": skipped}, report.tables, texts)


def _failed_gates(
    scores: Mapping[str, float], min_gain: float | None, max_loss: float | None, baseline: float | None
) -> list[str]:
    """One sentence for each gate that `memory` fails. A gate with nothing to compare with fails too."""
    memory, failed = scores["memory"], []
    for control in ("none", "wrong"):
        if min_gain is not None and memory - scores[control] < min_gain - _ROUNDING:
            failed.append(f"memory {memory:.3f} is not {min_gain} above {control} {scores[control]:.3f}")
    references = {
        name: score for name, score in (("text", scores.get("text")), ("the baseline", baseline)) if score is not None
    }
    if max_loss is not None and not references:
        failed.append("--max-loss has nothing to compare with: text is unavailable and there is no --baseline")
    for name, score in references.items():
        if score - memory > (max_loss or 0.0) + _ROUNDING and (max_loss is not None or name != "text"):
            failed.append(f"memory {memory:.3f} is more than {max_loss or 0} below {name} {score:.3f}")
    return failed


def _read_baseline(path: Path, questions: Sequence[Question]) -> float:
    """The `memory` score in an earlier result of `eval --json`, which must be for the same questions."""
    try:
        earlier = json.loads(read_text(path))
        score = float(earlier["conditions"]["memory"]["score"])
    except (ValueError, KeyError, TypeError, RecursionError) as error:
        raise InputError(f"--baseline {path} is not the output of `agentmem eval --json`") from error
    if not 0 <= score <= 1:
        raise InputError(f"--baseline {path} has a score of {score}, which is not from 0 to 1")
    if earlier.get("questions_hash") not in (None, questions_hash(questions)):
        raise InputError(f"--baseline {path} was measured on other questions; measure it again on these")
    return score


def _subject(job: Evaluate, model: str) -> dict[str, str]:
    """What a report names. It leaves out a server's address, which may hold a password."""
    entries = {
        "Model": f"{model} on a server" if job.base_url else model,
        "Skill library": job.skills,
        "Skill": ", ".join(as_texts(job.skill)),
        "Document store": job.docs,
        "Soft-token module": job.memorilla,
        "Document mode": job.mode,
        "Fact store": job.facts,
        "Guideline store": job.guidelines,
        "Tools": job.tools,
        "Team": job.team and f"{job.team}, {_without_folders(job.roles or 'sequential')}",
        "System instruction": job.system_file,
        "Questions": display_name(Path(job.input)),
    }
    shown = {label: value and _without_folders(value) for label, value in entries.items()}
    if not job.system_file and job.system != DEFAULT_SYSTEM:
        shown["System instruction"] = job.system
    return {label: str(value) for label, value in shown.items() if value}


def _without_folders(name: object) -> str:
    """Shorten an absolute path to its last part, since a report is shared, and the rest describes one machine."""
    return path.name if (path := Path(str(name))).is_absolute() else str(name)
