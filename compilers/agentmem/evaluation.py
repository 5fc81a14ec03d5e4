"""`agentmem.evaluate`"""

import json
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Annotated

from agentmem.errors import ScoreError
from agentmem.scores import Scores
from agentmem_compilers.agent.options import AgentOptions
from agentmem_compilers.jobs.flags import Flag, ModelName, PathLike, as_path, as_texts
from agentmem_compilers.jobs.keywords import taking
from agentmem_compilers.models.request import DEFAULT_SYSTEM
from agentmem_compilers.models.settings import require_range
from agentmem_compilers.progress import Note, Progress
from agentmem_compilers.romem.settings import PoolOptions
from agentmem_stores.errors import InputError
from agentmem_stores.sources.text import STDIN, display_name

_REPORT_FORMATS = {".json": "json", ".html": "html", ".htm": "html"}


@dataclass(frozen=True, kw_only=True)
class Evaluate(AgentOptions, PoolOptions):
    input: Annotated[PathLike, Flag("Question records with `answers`, `pattern`, `forbid` or calls.")] = field(
        kw_only=False
    )
    min_gain: Annotated[float | None, Flag("Fail unless memory beats none and wrong by this.")] = None
    max_loss: Annotated[float | None, Flag("Fail if memory trails text or --baseline by more.")] = None
    baseline: Annotated[PathLike | None, Flag("An earlier evaluation, as JSON.")] = None
    report: Annotated[PathLike | None, Flag("Write a report: .html, .json, or else Markdown.")] = None
    controls_only: Annotated[bool, Flag("Leave out other modes and baselines.")] = False
    no_steps_control: Annotated[bool, Flag("Also score a latent team with no latent steps.")] = False
    romem: Annotated[PathLike | None, Flag("Operators to score, on tasks and with --pool.")] = None
    judge: Annotated[ModelName | None, Flag("With --romem, a model that judges; at --base-url if given.")] = None

    def run(self, progress: Progress, show: Callable[[Scores], None] = lambda _: None) -> Scores:
        """`show` gets the scores, and the report is written, even if a gate fails."""
        require_range("--min-gain", self.min_gain, -1, 1)
        require_range("--max-loss", self.max_loss, -1, 1)
        report = as_path(self.report)
        if report and (report == STDIN or report.is_dir() or report.resolve() == Path(self.input).resolve()):
            raise InputError(f"--report {report} must name a file of its own")
        if self.romem:
            from agentmem.romem_scores import score_operators

            scores = score_operators(self, Path(self.romem), progress)
        else:
            scores = self._score_memories(progress)
        show(scores)
        if report:
            report.parent.mkdir(parents=True, exist_ok=True)
            # It is written in place, since it may be a pipe or a CI runner's own file.
            report.write_text(scores.reports[_REPORT_FORMATS.get(report.suffix.lower(), "markdown")](), "utf-8")
        if scores.failed_gates:
            raise ScoreError("; ".join(scores.failed_gates), scores)
        return scores

    def _score_memories(self, progress: Progress) -> Scores:
        from agentmem_compilers.agent.setup import open_agent
        from agentmem_compilers.workflows.evaluate import evaluate as answer_under_controls
        from agentmem_compilers.workflows.evaluate import read_baseline
        from agentmem_compilers.workflows.report import full_record, html_report, markdown_report, score_table
        from agentmem_stores.sources.questions import SCORED_BESIDE_TOOLS, SCORED_QUESTION

        records = self.read(self.input, SCORED_BESIDE_TOOLS if self.tools else SCORED_QUESTION, progress)
        earlier = read_baseline(Path(self.baseline), records.items) if self.baseline else None
        with open_agent(self, progress, records.items) as agent:
            evaluation = answer_under_controls(
                agent, records.items, progress, baselines=not self.controls_only, no_steps=self.no_steps_control
            )
        evaluation = replace(evaluation, subject=self._subject(agent.model_name))
        answers = evaluation.conditions["memory"].answers
        if self.skills and (bare := sum("skill" not in answer.labels for answer in answers)):
            progress(Note(f"no skill fits {bare} of {len(answers)} question(s); --skill NAME applies one anyway", True))
        failed = evaluation.failed_gates(self.min_gain, self.max_loss, earlier)
        reports = {
            "json": lambda: json.dumps(full_record(evaluation, failed), indent=2),
            "markdown": lambda: markdown_report(evaluation, failed),
            "html": lambda: html_report(evaluation, failed),
        }
        record = evaluation.summary() | {"failed_gates": failed, "skipped": records.skipped}
        return Scores(record, [score_table(evaluation)], reports)

    def _subject(self, model: str) -> dict[str, str]:
        """What a report names. It leaves out a server's address, which may hold a password."""
        from agentmem_compilers.workflows.report import without_folders

        entries = {
            "Model": model + " on a server" * bool(self.base_url),
            "Skill library": self.skills,
            "Skill": ", ".join(as_texts(self.skill)),
            "Document store": self.docs,
            "Soft-token module": self.memorilla,
            "Document mode": self.mode,
            "Fact store": self.facts,
            "Guideline store": self.guidelines,
            "Tools": self.tools,
            "Team": self.team and f"{self.team}, {without_folders(self.roles or 'sequential')}",
            "System instruction": self.system_file,
            "Questions": display_name(Path(self.input)),
        }
        shown = {label: value and without_folders(value) for label, value in entries.items()}
        if not self.system_file and self.system != DEFAULT_SYSTEM:
            shown["System instruction"] = self.system
        return {label: str(value) for label, value in shown.items() if value}


@taking(Evaluate)
def evaluate(evaluation: Evaluate) -> Scores:
    """Score memories beside three controls: no memory, the same knowledge as text, and the wrong memory.

    A gate that fails raises `agentmem.errors.ScoreError`, whose `result` has the scores.

    Returns:
        The number of `questions`, and `conditions`: for `none`, `text`, `memory` and `wrong`, a `score` and `tokens`.

    Example:
        scores = agentmem.evaluate("questions.jsonl", skills="lib", report="report.html")
        print({name: condition.score for name, condition in scores.conditions.items()})
    """
    return evaluation.run(evaluation.reporter)
