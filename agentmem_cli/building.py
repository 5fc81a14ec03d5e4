"""How a command runs a build, or answers --check."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

from agentmem.building import Build
from agentmem_cli.console import Reporter, emit, emit_json, emit_table
from agentmem_cli.options import Output
from agentmem_compilers.jobs.build import Build as JobBuild
from agentmem_compilers.jobs.build import Staleness, Table
from agentmem_compilers.progress import Note

Result = TypeVar("Result")


def run_job(build: JobBuild[Any, Result], output: Output) -> None:
    def show(result: Result) -> None:
        if output.json:
            emit_json(build.record(result))
            return
        for part in build.summary(result):
            if isinstance(part, Table):
                emit_table(part.header, part.rows)
            elif isinstance(part, Note):
                reporter(part)
            else:
                emit(part)

    with Reporter(output.quiet) as reporter:
        if build.check:
            answer_check(build.target, build.staleness(reporter, output.config), output, reporter)
        else:
            build.make(reporter, show, output.config)


def run_build(build: Build[Result], output: Output, show: Callable[[Result], None]) -> None:
    with Reporter(output.quiet) as reporter:
        if build.check:
            answer_check(build.target, build.staleness(reporter, output.config), output, reporter)
        else:
            build.make(reporter, show, output.config)


def answer_check(out: Path, staleness: Staleness, output: Output, reporter: Reporter) -> None:
    if output.json:
        emit_json({**staleness.record, "up_to_date": not staleness.reason})
    staleness.require_current(out)
    reporter(Note(f"{out} is up to date"))
