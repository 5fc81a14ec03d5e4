"""Data to stdout; messages and progress to stderr. Users' text is never read as markup."""

from __future__ import annotations

import json
import os
import re
import sys
import time
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Self

from agentmem_compilers.progress import Note, Step

if TYPE_CHECKING:
    from rich.progress import Progress as Bars

_LOG_SECONDS = 20
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def printable(text: str) -> str:
    """Without the control characters by which a file or a model could drive the terminal."""
    return _CONTROL.sub(lambda match: ascii(match[0])[1:-1], text)


def say(message: str) -> None:
    sys.stderr.write(printable(message) + "\n")


def emit(text: str, end: str = "\n") -> None:
    sys.stdout.write((printable(text) if sys.stdout.isatty() else text) + end)
    sys.stdout.flush()


def emit_json(value: object) -> None:
    emit(json.dumps(value, default=str))


def emit_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Plain aligned columns, the same on a terminal and in a log."""
    cells = [[printable(str(cell)) for cell in row] for row in (header, *rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    for row in cells:
        emit("  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip())


def say_trace(trace: Sequence[Mapping[str, Any]]) -> None:
    for entry in trace:
        given = f"{entry['tokens']:,} tokens ({', '.join(entry['forms'])})" if entry["forms"] else "nothing"
        sources = f" from {', '.join(entry['sources'])}" if entry["sources"] else ""
        left_out = f", without {', '.join(entry['left_out'])}" if entry["left_out"] else ""
        cut = "; cut to fit" if entry["cut"] else ""
        say(f"{entry['memory']}: {given}{sources}{cut}{left_out}")
        compiled = entry.get("compiled")
        if compiled and (compiled["system"] or compiled["tools"]):
            dropped = ["the system prompt", *compiled["tools"]] if compiled["system"] else compiled["tools"]
            say(f"{entry['memory']}: compiled, so left out of the prompt: {', '.join(dropped)}")
    if not trace:
        say("no memory was used")


class Reporter:
    """A progress callback: bars on a terminal, occasional lines in a log. `quiet` leaves only the warnings."""

    def __init__(self, quiet: bool, *, bars: bool = True) -> None:
        self._quiet = quiet
        self._on_terminal = bars and sys.stderr.isatty() and os.environ.get("TERM") != "dumb"
        self._bars: Bars | None = None
        self._first: Step | None = None
        self._started = self._logged = 0.0
        self._said: set[str] = set()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._end_stage()

    def __call__(self, event: Step | Note) -> None:
        if isinstance(event, Note):
            if (event.warning or not self._quiet) and event.text not in self._said:
                self._said.add(event.text)
                say(("warning: " if event.warning else "") + event.text)
        elif not self._quiet:
            self._step(event)

    def _step(self, step: Step) -> None:
        now = time.monotonic()
        if self._first is None or self._first.stage != step.stage:
            self._end_stage()
            self._first, self._started, self._logged = step, now, now
        elapsed = now - self._started
        rate = (step.done - self._first.done) / elapsed if elapsed else 0.0
        pace = f"{rate:.1f}/s, {_clock((step.total - step.done) / rate)} left" if rate else ""
        if step.done == step.total:
            self._end_stage()
            if elapsed >= 1:
                say(f"{step.stage}: {step.total} in {_clock(elapsed)}")
        elif self._on_terminal:
            self._draw(step, pace)
        elif now - self._logged >= _LOG_SECONDS:
            self._logged = now
            say(f"{step.stage}: {step.done}/{step.total}, {pace}")

    def _draw(self, step: Step, pace: str) -> None:
        from rich.console import Console
        from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn

        if self._bars is None:
            label, tail = (TextColumn(text, markup=False) for text in ("{task.description}", "{task.fields[pace]}"))
            columns = (label, BarColumn(), MofNCompleteColumn(), tail)
            self._bars = Progress(*columns, console=Console(stderr=True), transient=True, redirect_stdout=False)
            self._bars.add_task(step.stage, total=step.total, pace="")
            self._bars.start()
        self._bars.update(self._bars.task_ids[0], completed=step.done, pace=pace)

    def _end_stage(self) -> None:
        if self._bars:
            self._bars.stop()
        self._bars = self._first = None


def _clock(seconds: float) -> str:
    return f"{int(seconds) // 60}:{int(seconds) % 60:02}"
