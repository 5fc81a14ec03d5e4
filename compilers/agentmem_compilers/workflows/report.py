"""An evaluation as a table, as Markdown for a CI summary, as a page, and as JSON with every reply."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from agentmem_compilers.workflows.evaluate import Evaluation
from agentmem_compilers.workflows.html_report import AnsweredQuestion, ScoredReply, encodable, html_page
from agentmem_stores.sources.questions import Question

if TYPE_CHECKING:
    from agentmem_compilers.romem.evaluation import RomemEvaluation

_MAX_LISTED, _MAX_CELL = 50, 300
_CALL_RATES = {"right_tool": "right tool", "exact_call": "exact call", "no_call": "rightly no call"}
_CHANGES = {(True, False): "Broken", (False, False): "Still failing", (False, True): "Fixed"}


def score_table(evaluation: Evaluation) -> tuple[Sequence[str], list[Sequence[str]]]:
    """The header and the rows of the table of scores, with one row for each condition."""
    header: tuple[str, ...] = (
        "condition",
        "score",
        "95% interval",
        "prompt tokens",
        "seconds",
        "repetition",
        "cut short",
    )
    conditions = evaluation.summary()["conditions"]
    call_rates = {key: title for key, title in _CALL_RATES.items() if conditions["memory"].get(key) is not None}
    header = (*header, *call_rates.values())
    rows: list[Sequence[str]] = [
        (
            name,
            f"{figures['score']:.2f}",
            "{:.2f}-{:.2f}".format(*figures["interval"]),
            f"{figures['tokens']:.0f}",
            f"{figures['seconds']:.2f}",
            f"{figures['repetition']:.2f}",
            f"{figures['truncated']}/{len(evaluation.questions)}",
            *(f"{figures[key]:.2f}" for key in call_rates),
        )
        for name, figures in conditions.items()
    ]
    return header, rows + [(name, "unavailable", *["-"] * (len(header) - 2)) for name in evaluation.unavailable]


def full_record(evaluation: Evaluation, failed_gates: Sequence[str]) -> dict[str, Any]:
    """The summary and every reply. A later run can take this record as its --baseline."""
    answers = {
        name: [
            answer.record() | {"passed": passed}
            for answer, passed in zip(condition.answers, condition.passed, strict=True)
        ]
        for name, condition in evaluation.conditions.items()
    }
    return evaluation.summary() | {"failed_gates": list(failed_gates), "answers": answers}


def markdown_report(evaluation: Evaluation, failed_gates: Sequence[str]) -> str:
    parts = [markdown_heading(evaluation.subject), f"{len(evaluation.questions)} questions."]
    parts.append(markdown_table(*score_table(evaluation)))
    parts += [f"**Gate failed:** {gate}" for gate in failed_gates]
    for title, rows in changes(evaluation).items():
        shown = f", first {_MAX_LISTED} shown" if len(rows) > _MAX_LISTED else ""
        cells = [[*map(literal, (question, *replies))] for question, _, *replies in rows[:_MAX_LISTED]]
        parts += [f"## {title} ({len(rows)}{shown})", markdown_table(("question", "none", "memory"), cells)]
    return "\n\n".join(parts) + "\n"


def markdown_heading(subject: Mapping[str, str]) -> str:
    """The title of a report, and one line that names what was evaluated."""
    entries = " · ".join(f"**{literal(label)}:** {literal(value)}" for label, value in subject.items())
    return encodable(f"# Evaluation\n\n{entries}".rstrip())


def html_report(evaluation: Evaluation, failed_gates: Sequence[str]) -> str:
    return html_page(
        evaluation.summary(),
        failed_gates,
        [score_table(evaluation)],
        changes(evaluation),
        subject=evaluation.subject,
        answered=_answered_questions(evaluation),
    )


def _answered_questions(evaluation: Evaluation) -> list[AnsweredQuestion]:
    replies: list[list[ScoredReply]] = [[] for _ in evaluation.questions]
    for name, condition in evaluation.conditions.items():
        for row, answer, passed in zip(replies, condition.answers, condition.passed, strict=True):
            row.append(ScoredReply(name, "passed" if passed else "failed", answer.shown))
    return [
        AnsweredQuestion(question.id, question.text, _expected(question), row)
        for question, row in zip(evaluation.questions, replies, strict=True)
    ]


def answered_tasks(evaluation: "RomemEvaluation") -> list[AnsweredQuestion]:
    """RoMem's tasks for `html_page`. A task is listed once for each model that read it."""
    answered = []
    for outcomes in zip(*evaluation.conditions.values(), strict=True):
        replies = [
            ScoredReply(name, f"F1 {outcome.f1:.2f}", outcome.answer)
            for name, outcome in zip(evaluation.conditions, outcomes, strict=True)
        ]
        task, reader = outcomes[0].task, outcomes[0].reader
        answered.append(
            AnsweredQuestion(f"{task.id}, read by {reader}", task.question, "\n".join(task.answers), replies)
        )
    return answered


def changes(evaluation: Evaluation) -> dict[str, list[Sequence[str]]]:
    """The questions that the memory broke, left failing and fixed, under those titles.

    Each row has the question, what was expected, and the replies without and with the memory.
    """
    without_memory, with_memory = evaluation.conditions["none"], evaluation.conditions["memory"]
    groups: dict[str, list[Sequence[str]]] = {title: [] for title in _CHANGES.values()}
    for index, outcome in enumerate(zip(without_memory.passed, with_memory.passed, strict=True)):
        if title := _CHANGES.get(outcome):
            question = evaluation.questions[index]
            replies = without_memory.answers[index].shown, with_memory.answers[index].shown
            groups[title].append((question.text, _expected(question), *replies))
    return {title: rows for title, rows in groups.items() if rows}


def _expected(question: Question) -> str:
    """Everything that a reply is scored by, one item a line."""
    rules = [f"{name}: {text}" for name, text in (("pattern", question.pattern), ("forbid", question.forbid)) if text]
    calls = [] if question.expected_calls is None else [*map(str, question.expected_calls)] or ["no call"]
    return "\n".join([*question.answers, *rules, *calls])


def markdown_table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in (header, ["---"] * len(header), *rows))


def literal(text: str) -> str:
    """Escape text so that Markdown shows it as it is, within a table's cell. Long text is cut, and marked so."""
    text = text.strip()
    escaped = re.sub(r"([!-/:-@\[-`{-~])", r"\\\1", text[:_MAX_CELL])
    return "<br>".join(escaped.splitlines()) + ("…" if len(text) > _MAX_CELL else "")


def without_folders(name: object) -> str:
    """Shorten an absolute path to its last part, since a report is shared, and the rest describes one machine."""
    return path.name if (path := Path(str(name))).is_absolute() else str(name)
