"""Writes docs/commands.md from the commands themselves: `make reference`."""

from pathlib import Path

import typer

from agentmem_cli.main import app

PAGE = Path(__file__).parents[1] / "docs/commands.md"
_OPENING = """# Command reference

`make reference` writes this page. [The command line](cli.md) has JSON keys, exit codes and `agentmem.yaml`.
"""


def reference():
    commands = typer.main.get_command(app).commands
    rows = {name: [*map(_row, command.params)] for name, command in commands.items()}
    common = [row for row in rows["ask"] if all(row in own for own in rows.values())]
    parts = [_OPENING, "## Every command\n", _table(common)]
    for name, command in commands.items():
        example = command.epilog.partition("\b\n")[2]
        parts += [f"## {name}\n", " ".join(command.help.split()) + "\n", f"```sh\n{example}\n```\n"]
        parts += [_table(own)] if (own := [row for row in rows[name] if row not in common]) else []
    return "\n".join(parts)


def _row(parameter):
    is_flag = parameter.opts[0].startswith("-")
    name = ", ".join(parameter.opts) if is_flag else parameter.metavar or parameter.name.upper()
    default = "" if parameter.default is None or parameter.default is False else str(parameter.default)
    return name, "required" if parameter.required else default, parameter.help


def _table(rows):
    lines = [f"| `{name}` | {default} | {text.replace('|', '&#124;')} |" for name, default, text in rows]
    return "\n".join(["| Name | Default | Meaning |", "|---|---|---|", *lines]) + "\n"


if __name__ == "__main__":
    PAGE.write_text(reference(), "utf-8")
