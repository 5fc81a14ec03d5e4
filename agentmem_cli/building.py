"""How a command runs a build, or answers --check."""

from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

from agentmem.building import Build, Staleness
from agentmem_cli.console import Reporter, emit_json
from agentmem_cli.options import Output
from agentmem_compilers.progress import Note

Result = TypeVar("Result")


def run_build(build: Build[Result], output: Output, show: Callable[[Result], None]) -> None:
    with Reporter(output.quiet) as reporter:
        if build.check:
            answer_check(build.target, build.staleness(reporter, output.config), output, reporter)
        else:
            build.run(reporter, show, output.config)


def answer_check(out: Path, staleness: Staleness, output: Output, reporter: Reporter) -> None:
    if output.json:
        emit_json({**staleness.record, "up_to_date": not staleness.reason})
    staleness.require_current(out)
    reporter(Note(f"{out} is up to date"))
