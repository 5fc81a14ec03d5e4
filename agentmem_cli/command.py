"""Making a command from a build's class or from a function: its flags, its --help, and running it.

An option's `Flag` is all that typer is told. A function takes single options as parameters that are annotated with a
`Flag`, and a group of options as a parameter that is annotated with the group's dataclass.
"""

import dataclasses
import inspect
import os
from collections.abc import Callable, Sequence
from importlib import import_module
from pathlib import Path
from pkgutil import resolve_name
from types import NoneType
from typing import Annotated, Any, get_args

import typer
from typer.core import TyperCommand

from agentmem_cli.config import apply_config
from agentmem_cli.console import Reporter, emit, emit_json, emit_table
from agentmem_cli.options import Common, Output
from agentmem_compilers.jobs.build import Build, Outcome, Table
from agentmem_compilers.jobs.flags import Option, PathLike, options_of
from agentmem_compilers.progress import Note

# A keyword may take several types. Its flag takes the command-line type of the first of these that is among them.
_FLAG_TYPES: dict[Any, Any] = {
    Sequence[PathLike]: list[Path],
    Sequence[str]: list[str],
    os.PathLike[str]: Path,
    str: str,
}


class Command(TyperCommand):
    """Its --help shows the usual flags and an example first.

    Where no `usual_flags` are named, they are all that not every command has.
    """

    example: str = ""
    usual_flags: Sequence[str] = ()
    options: Sequence[Option] = ()

    def format_options(self, ctx: Any, formatter: Any) -> None:
        rows = {parameter.opts[0]: parameter.get_help_record(ctx) for parameter in self.get_params(ctx)}
        arguments = [rows.pop(name) for name in list(rows) if not name.startswith("-")]
        usual = [rows.pop(name) for name in self.usual_flags]
        common = [rows.pop(option.spelling) for option in options_of(Common) if option.spelling in rows]
        help_flag = rows.popitem()[1]
        others = list(rows.values())
        _section(formatter, "Arguments", arguments)
        _section(formatter, "Usual flags", usual or others)
        with formatter.section("Example"):
            formatter.write("".join(f"  {line}\n" for line in self.example.splitlines()))
        _section(formatter, "More flags", others if usual else [])
        _section(formatter, "Flags of every command", [*common, help_flag])


def _section(formatter: Any, title: str, rows: Sequence[Any]) -> None:
    if rows:
        with formatter.section(title):
            formatter.write_dl(rows)


def make_command(name: str, summary: str, build: str | None) -> Command:
    """A command that is no `build` has a module with a function `command`, an `EXAMPLE`, and perhaps `USUAL` flags."""
    function: Callable[..., None]
    if build:
        job = resolve_name(f"agentmem_compilers.{build}")
        function, example, usual_flags = _run_build, job.example, job.usual_flags
        groups, singles, details = {"build": job, "output": Output}, [], None
    else:
        module = import_module(f"agentmem_cli.commands.{name.replace('-', '_')}")
        function, example, usual_flags = module.command, module.EXAMPLE, getattr(module, "USUAL", ())
        groups, singles, details = _groups_of(function), _single_options_of(function), inspect.getdoc(function)
    options = [*singles, *(option for group in groups.values() for option in options_of(group))]

    def call(**values: Any) -> None:
        for option in singles:
            option.require_valid(values[option.keyword])
        built = {
            parameter: group(**{option.keyword: values.pop(option.keyword) for option in options_of(group)})
            for parameter, group in groups.items()
        }
        function(**values, **built)

    parameters = [*map(_typer_parameter, options)]
    vars(call)["__signature__"] = inspect.Signature(parameters)
    call.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    alone = typer.Typer(add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)
    alone.command(name, cls=Command, help=f"{summary}\n\n{details}" if details else summary)(call)
    command = typer.main.get_command(alone)
    assert isinstance(command, Command)
    command.example, command.usual_flags, command.options = example, usual_flags, options
    return command


def _groups_of(function: Callable[..., None]) -> dict[str, Any]:
    annotations = inspect.get_annotations(function)
    return {name: annotation for name, annotation in annotations.items() if dataclasses.is_dataclass(annotation)}


def _single_options_of(function: Callable[..., None]) -> list[Option]:
    options = []
    for parameter in inspect.signature(function).parameters.values():
        if not dataclasses.is_dataclass(parameter.annotation):
            annotation, flag = get_args(parameter.annotation)
            default = dataclasses.MISSING if parameter.default is parameter.empty else parameter.default
            options.append(Option(parameter.name, annotation, default, flag))
    return options


def _typer_parameter(option: Option) -> inspect.Parameter:
    shown: dict[str, Any] = {"help": option.flag.help, "metavar": option.flag.metavar}
    if option.keyword == "config":  # it sets the other flags' defaults, so it is read before them
        shown |= {"is_eager": True, "callback": apply_config}
    spelling = f"{option.spelling}/--no-{option.spelling[2:]}" if option.default is True else option.spelling
    spellings = filter(None, (spelling, option.flag.short))
    declaration = typer.Argument(**shown) if option.flag.is_argument else typer.Option(*spellings, **shown)
    types = option.types
    flag_type = next((flag_type for member, flag_type in _FLAG_TYPES.items() if member in types), types[0])
    return inspect.Parameter(
        option.keyword,
        inspect.Parameter.KEYWORD_ONLY,
        default=inspect.Parameter.empty if option.is_required else option.default,
        annotation=Annotated[flag_type | None if NoneType in types else flag_type, declaration],
    )


def _run_build(build: Build[Any, Any], output: Output) -> None:
    reporter = Reporter(output.quiet)

    def show(result: Outcome) -> None:
        if output.json:
            emit_json(result.record())
            return
        for part in build.summary(result):
            if isinstance(part, Table):
                emit_table(part.header, part.rows)
            elif isinstance(part, Note):
                reporter(part)
            else:
                emit(part)

    with reporter:
        if not build.check:
            build.make(reporter, show, output.config)
            return
        staleness = build.staleness(reporter, output.config)
        if output.json:
            emit_json({**staleness.record, "up_to_date": not staleness.reason})
        staleness.require_current(build.target)
        reporter(Note(f"{build.target} is up to date"))
