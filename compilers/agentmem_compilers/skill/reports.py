"""The parts of a build's report in words. Nothing here needs torch, so `inspect` and `diff` stay quick."""

from collections.abc import Mapping

LOGGED = "logged"
"""The kind of the held-out turns, beside the kinds of made case."""

RIVALS = {"text": "its text", "previous": "the skill that it would replace"}
_SHOWN_CHARACTERS = 60


def described(kind: str, figures: Mapping[str, float]) -> str:
    """Describe how a skill did beside a rival on one kind of turn."""
    turns = f"{figures['turns']} {'held-out turns' if kind == LOGGED else kind.replace('_', ' ') + ' cases'}"
    interval = f"{100 * figures['low']:+.0f} to {100 * figures['high']:+.0f} points"
    return f"{turns}: {figures['skill']:.0%} against {figures['rival']:.0%} ({interval})"


def statement_line(statement: Mapping[str, str]) -> str:
    fate = "compiled" if statement["kept"] == "compiled" else f"stays text ({statement['kept']})"
    return f'{fate}: "{shortened(statement["text"])}": {statement["why"]}'


def shortened(statement: str) -> str:
    line = " ".join(statement.split())
    return line if len(line) <= _SHOWN_CHARACTERS else f"{line[: _SHOWN_CHARACTERS - 3]}..."
