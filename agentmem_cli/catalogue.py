"""The list of commands. Each is imported and built on first use, so that starting one does not pay for the rest."""

from collections.abc import MutableMapping
from importlib import import_module
from typing import Any

import typer
from typer.core import TyperGroup

NAMES = (
    *("compile-skill", "mine-skills", "encode-docs", "build-memorilla", "search"),
    *("route", "consolidate", "rollback", "migrate", "history"),
    *("extract-guidelines", "evolve", "import-playbook", "review", "feedback", "deliver", "calibrate", "export"),
    *("diff", "train-romem", "romem"),
    *("ask", "chat", "serve", "mcp", "export-prompt", "eval"),
    *("init", "merge", "forget", "inspect", "verify", "cache", "doctor"),
)
"""In the order of --help. Each has a module in `commands`, with a function `command` and an `EXAMPLE`."""


class Catalogue(TyperGroup):
    """Behaves as a group that was given every command of `NAMES`."""

    @property
    def commands(self) -> MutableMapping[str, Any]:
        return {name: self.get_command(None, name) for name in (*NAMES, *self._built)}

    @commands.setter
    def commands(self, given: MutableMapping[str, Any]) -> None:
        self._built = dict(given)

    def add_command(self, cmd: Any, name: str | None = None) -> None:
        self._built[name or cmd.name] = cmd

    def get_command(self, ctx: Any, cmd_name: str) -> Any:
        if cmd_name in NAMES and cmd_name not in self._built:
            module = import_module(f"agentmem_cli.commands.{cmd_name.replace('-', '_')}")
            alone = typer.Typer(add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)
            alone.command(cmd_name, epilog=f"Example:\n\n\b\n{module.EXAMPLE}")(module.command)
            self.add_command(typer.main.get_command(alone))
        return self._built.get(cmd_name)
