"""An evaluation as a table, as Markdown for a CI summary, and as JSON with every reply."""

import re
from collections.abc import Sequence
from typing import Any

from agentmem_compilers.workflows.evaluate import Evaluation

_MAX_LISTED, _MAX_CELL = 50, 300


def score_table(evaluation: Evaluation) -> tuple[Sequence[str], list[Sequence[str]]]:
    """The header and the rows."""
    header = ("condition", "score", "95% interval", "prompt tokens", "seconds", "repetition", "cut short")
    rows: list[Sequence[str]] = [
        (
            name,
            f"{figures['score']:.2f}",
            "{:.2f}-{:.2f}".format(*figures["interval"]),
            f"{figures['tokens']:.0f}",
            f"{figures['seconds']:.2f}",
            f"{figures['repetition']:.2f}",
            f"{figures['truncated']}/{len(evaluation.questions)}",
        )
        for name, figures in evaluation.summary()["conditions"].items()
    ]
    return header, rows + [(name, "unavailable", *["-"] * (len(header) - 2)) for name in evaluation.unavailable]


def full_record(evaluation: Evaluation, failed_gates: Sequence[str]) -> dict[str, Any]:
    """The summary, which serves as a later --baseline, and every answer."""
    answers = {
        name: [answer.record() | {"passed": ok} for answer, ok in zip(c.answers, c.passed, strict=True)]
        for name, c in evaluation.conditions.items()
    }
    return evaluation.summary() | {"failed_gates": list(failed_gates), "answers": answers}


def markdown_report(evaluation: Evaluation, failed_gates: Sequence[str]) -> str:
    bare, memory = evaluation.conditions["none"], evaluation.conditions["memory"]
    parts = ["# Evaluation", f"{len(evaluation.questions)} questions.", markdown_table(*score_table(evaluation))]
    parts += [f"**Gate failed:** {gate}" for gate in failed_gates]
    outcomes = list(zip(bare.passed, memory.passed, strict=True))
    for title, outcome in (("Broken", (True, False)), ("Still failing", (False, False)), ("Fixed", (False, True))):
        if rows := [row for row, own in enumerate(outcomes) if own == outcome]:
            texts = [(evaluation.questions[i].text, bare.answers[i].text, memory.answers[i].text) for i in rows]
            shown = f", first {_MAX_LISTED} shown" if len(rows) > _MAX_LISTED else ""
            cells = [[literal(text) for text in row] for row in texts[:_MAX_LISTED]]
            parts += [f"## {title} ({len(rows)}{shown})", markdown_table(("question", "none", "memory"), cells)]
    return "\n\n".join(parts) + "\n"


def markdown_table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in (header, ["---"] * len(header), *rows))


def literal(text: str) -> str:
    """Text that renders as itself, on one line."""
    text = " ".join(text.split())
    return re.sub(r"([!-/:-@\[-`{-~])", r"\\\1", text[:_MAX_CELL]) + ("…" if len(text) > _MAX_CELL else "")
