"""A command's --help: its usual flags and an example first, and the rest after them."""

from collections.abc import Sequence
from typing import Any

from typer.core import TyperCommand

from agentmem_cli.options import Common
from agentmem_compilers.jobs.flags import options_of


class Command(TyperCommand):
    """Where no `usual_flags` are named, they are all that not every command has."""

    example: str = ""
    usual_flags: Sequence[str] = ()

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
