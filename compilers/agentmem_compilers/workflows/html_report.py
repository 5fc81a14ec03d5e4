"""An evaluation as one HTML page that needs no script, font or other file."""

from collections.abc import Mapping, Sequence
from importlib.resources import files
from typing import Any

from jinja2 import Environment, StrictUndefined

Table = tuple[Sequence[str], Sequence[Sequence[str]]]


def html_page(
    summary: Mapping[str, Any],
    failed_gates: Sequence[str],
    tables: Sequence[Table],
    changes: Mapping[str, Sequence[Sequence[str]]],
) -> str:
    """`changes` has, under each title, rows of the question, its answers, and the replies without and with memory."""
    source = files(__package__).joinpath("report.html.jinja").read_text("utf-8")
    template = Environment(autoescape=True, undefined=StrictUndefined, trim_blocks=True).from_string(source)
    most_tokens = max(1, *(figures["tokens"] for figures in summary["conditions"].values()))
    return template.render(summary, gates=failed_gates, tables=tables, changes=changes, most_tokens=most_tokens)
