"""An evaluation as tables, as JSON with every reply, as Markdown for a CI summary, and as one HTML page."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from importlib.resources import files
from typing import Any

from jinja2 import Environment, StrictUndefined

from agentmem_compilers.jobs.build import Table
from agentmem_compilers.romem.scoring import RomemEvaluation
from agentmem_compilers.workflows.evaluating.controls import Evaluation
from agentmem_compilers.workflows.evaluating.guarding import guard_table
from agentmem_stores.sources.questions import Question

_MAX_LISTED = 50  # questions under one title, in Markdown
_MAX_CELL = 300  # characters
_CALL_RATES = {"right_tool": "right tool", "exact_call": "exact call", "no_call": "rightly no call"}
_CHANGES = {(True, False): "Broken", (False, False): "Still failing", (False, True): "Fixed"}
_MEANINGS = {
    "none": "The model answers with no memory.",
    "text": "The same knowledge is put in the prompt as plain text: a skill's whole source, the best passages, "
    "the recalled facts, or every guideline.",
    "memory": "The model answers with the memory under test.",
    "wrong": "The model gets a memory that should not help: another skill, unrelated content, or a decoy. "
    "If this scores as well as memory, the gain does not come from what the memory holds.",
    "single": "One agent answers in place of the team, with the same memories.",
    "no steps": "The same team answers without its latent steps, in which agents think in vectors instead of words. "
    "If this scores as well as memory, those steps add nothing.",
    "no adapter": "Facts come only as text from the ledger, without the adapter that was trained on them.",
    "rag": "The best passages of the documents are put in the prompt as text.",
    "passage": "Only the one best passage is put in the prompt as text.",
    "sentence": "The sentence that best matches the question is put in the prompt.",
    "soft": "The nearest passages are compressed into a few soft tokens, which are vectors in place of text.",
    "hybrid": "A trained chooser picks soft, sentence, passage or rag for each question. "
    "With no chooser, the model gets both soft tokens and passages.",
    "full": "Every passage that the question may see is put in the prompt as text.",
    "oracle": "For each question, the shortest prompt that passed is taken from soft, sentence, passage and rag. "
    "This looks at the right answers, so it is an upper bound and not a usable method.",
}
_ROMEM_MEANINGS = {
    "none": "The reader gets the question alone.",
    "text": "The reader gets all of the writer's steps, as they were written.",
    "memory": "The reader gets the context that the operators under test made for it from the writer's steps.",
    "wrong": "The reader gets the context that was made for another task.",
    "chain of thought": "The reader gets all of the steps, and is asked to think step by step.",
    "self-ask": "The reader gets all of the steps, and is asked to pose and answer follow-up questions.",
    "top-k": "The reader gets only the two steps that are nearest to the question.",
    "best fixed format": "Every reader gets the steps in one fixed format: the one that scored best on these tasks.",
    "no profile": "The same operators run without knowing which model writes or reads.",
    "no write operator": "The same operators run, but the steps are stored as they were written, not as notes.",
}


@dataclass(frozen=True)
class ScoredReply:
    """One condition's reply. `result` is a word such as "passed", or a score."""

    condition: str
    result: str
    text: str


@dataclass(frozen=True)
class AnsweredQuestion:
    """A question as the page lists it, with every condition's reply."""

    id: str
    text: str
    expected: str
    replies: Sequence[ScoredReply]


@dataclass(frozen=True, kw_only=True)
class Report:
    """What every form of report is made from.

    `answers` has each condition's replies as records. `changes` has, under each title, rows of a question, what was
    expected, and the replies without and with memory. `subject` maps a label, such as "Model", to what was evaluated.
    """

    summary: dict[str, Any]
    tables: Sequence[Table]
    answers: Mapping[str, Sequence[Mapping[str, Any]]]
    answered: Sequence[AnsweredQuestion]
    changes: Mapping[str, Sequence[Sequence[str]]] = field(default_factory=dict)
    subject: Mapping[str, str] = field(default_factory=dict)
    failed_gates: Sequence[str] = ()
    is_romem: bool = False

    def record(self) -> dict[str, Any]:
        """The summary and every reply. A later run can take this record as its --baseline."""
        return self.summary | {"failed_gates": list(self.failed_gates), "answers": self.answers}

    def markdown(self) -> str:
        subject = " · ".join(f"**{_literal(label)}:** {_literal(value)}" for label, value in self.subject.items())
        parts = [_encodable(f"# Evaluation\n\n{subject}".rstrip())]
        parts.append(f"{self.summary['questions']} {'tasks' if self.is_romem else 'questions'}.")
        shown = _literal if self.is_romem else str  # RoMem's tables hold the names that users gave their models
        for table in self.tables:
            rows = [[shown(cell) for cell in row] for row in table.rows]
            parts.append(markdown_table([*map(shown, table.header)], rows))
        parts += [f"**Gate failed:** {gate}" for gate in self.failed_gates]
        for title, changed in self.changes.items():
            cut = f", first {_MAX_LISTED} shown" if len(changed) > _MAX_LISTED else ""
            rows = [[*map(_literal, (question, *replies))] for question, _, *replies in changed[:_MAX_LISTED]]
            parts += [f"## {title} ({len(changed)}{cut})", markdown_table(("question", "none", "memory"), rows)]
        return "\n\n".join(parts) + "\n"

    def html(self) -> str:
        """The page needs no script, font or other file."""
        source = files(__package__).joinpath("report.html.jinja").read_text("utf-8")
        template = Environment(autoescape=True, undefined=StrictUndefined, trim_blocks=True).from_string(source)
        page = template.render(
            self.summary | vars(self),
            meanings=_ROMEM_MEANINGS if self.is_romem else _MEANINGS,
            most_tokens=max(1, *(figures["tokens"] for figures in self.summary["conditions"].values())),
        )
        return _encodable(page)


def agent_report(evaluation: Evaluation) -> Report:
    summary = evaluation.summary()
    answers: dict[str, list[dict[str, Any]]] = {name: [] for name in evaluation.conditions}
    replies: list[list[ScoredReply]] = [[] for _ in evaluation.questions]
    for name, condition in evaluation.conditions.items():
        for row, answer, passed in zip(replies, condition.answers, condition.passed, strict=True):
            answers[name].append(answer.record() | {"passed": passed})
            row.append(ScoredReply(name, "passed" if passed else "failed", answer.shown))
    answered = [
        AnsweredQuestion(question.id, question.text, _expected(question), row)
        for question, row in zip(evaluation.questions, replies, strict=True)
    ]
    tables = [_agent_table(summary), *([guard_table(summary["guard"])] if "guard" in summary else [])]
    return Report(summary=summary, tables=tables, answers=answers, answered=answered, changes=_changes(evaluation))


def _agent_table(summary: Mapping[str, Any]) -> Table:
    conditions = summary["conditions"]
    call_rates = {key: title for key, title in _CALL_RATES.items() if conditions["memory"].get(key) is not None}
    header = ["condition", "score", "95% interval", "prompt tokens", "seconds", "repetition", "cut short"]
    header += call_rates.values()
    rows = [
        [
            name,
            f"{figures['score']:.2f}",
            "{:.2f}-{:.2f}".format(*figures["interval"]),
            f"{figures['tokens']:.0f}",
            f"{figures['seconds']:.2f}",
            f"{figures['repetition']:.2f}",
            f"{figures['truncated']}/{summary['questions']}",
            *(f"{figures[key]:.2f}" for key in call_rates),
        ]
        for name, figures in conditions.items()
    ]
    rows += [[name, "unavailable", *["-"] * (len(header) - 2)] for name in summary["unavailable"]]
    return Table(header, rows)


def _changes(evaluation: Evaluation) -> dict[str, list[Sequence[str]]]:
    """The questions that the memory broke, left failing and fixed, under those titles."""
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


def romem_report(evaluation: RomemEvaluation, questions_hash: str) -> Report:
    """A task is listed once for each model that read it."""
    conditions = evaluation.conditions
    summary = evaluation.summary() | {"questions_hash": questions_hash, "unavailable": []}
    answers = {name: [outcome.record() for outcome in outcomes] for name, outcomes in conditions.items()}
    answered = []
    for outcomes in zip(*conditions.values(), strict=True):
        replies = [
            ScoredReply(name, f"F1 {outcome.f1:.2f}", outcome.answer)
            for name, outcome in zip(conditions, outcomes, strict=True)
        ]
        task, label = outcomes[0].task, f"{outcomes[0].task.id}, read by {outcomes[0].reader}"
        answered.append(AnsweredQuestion(label, task.question, "\n".join(task.answers), replies))
    return Report(summary=summary, tables=_romem_tables(summary), answers=answers, answered=answered, is_romem=True)


def _romem_tables(summary: Mapping[str, Any]) -> list[Table]:
    conditions, memory = summary["conditions"], summary["conditions"]["memory"]
    header = ["F1", "gain over text", "exact", "contains", "judged", "prompt tokens"]

    def cells(figures: Mapping[str, Any]) -> list[str]:
        rates = ("-" if figures[key] is None else f"{figures[key]:.2f}" for key in ("exact", "contains", "judged"))
        gain = "{:+.3f} ({:+.3f} to {:+.3f})".format(figures["gain"], *figures["gain_interval"])
        return [f"{figures['score']:.3f}", gain, *rates, f"{figures['tokens']:.0f}"]

    by_pair = [[pair["writer"], pair["reader"], *cells(pair)] for pair in memory["pairs"]]
    return [
        Table(["condition", *header], [[name, *cells(figures)] for name, figures in conditions.items()]),
        Table(["memory, by reader", *header], [[id, *cells(figures)] for id, figures in memory["readers"].items()]),
        Table(["writer", "reader", *header], by_pair),
    ]


def markdown_table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in (header, ["---"] * len(header), *rows))


def _literal(value: object) -> str:
    """Escape text so that Markdown shows it as it is, within a table's cell. Long text is cut, and marked so."""
    text = str(value).strip()
    escaped = re.sub(r"([!-/:-@\[-`{-~])", r"\\\1", text[:_MAX_CELL])
    return "<br>".join(escaped.splitlines()) + ("…" if len(text) > _MAX_CELL else "")


def _encodable(text: str) -> str:
    """Replace lone surrogates, which a path that is not UTF-8 has, and which could not be written to a file."""
    return text.encode(errors="replace").decode()
