"""The list of commands. Each is imported and built on first use, so that starting one does not pay for the rest."""

import inspect
from collections.abc import MutableMapping
from importlib import import_module
from types import ModuleType
from typing import Any

import typer
from typer.core import TyperGroup

from agentmem_cli.help import Command

GROUPS = {
    "Build a memory": (
        *("compile-skill", "encode-docs", "build-memorilla", "route", "consolidate"),
        *("extract-guidelines", "train-romem"),
    ),
    "Use and measure memories": ("ask", "chat", "serve", "mcp", "search", "deliver", "romem", "eval"),
    "Take them to other tools": ("export", "export-prompt"),
    "Learn by attempting tasks": ("mine-skills", "evolve", "calibrate"),
    "Look after guidelines": ("review", "feedback", "diff", "import-playbook"),
    "Look after facts": ("history", "rollback", "migrate"),
    "Projects, stores and this machine": ("init", "inspect", "verify", "merge", "forget", "cache", "doctor"),
}
"""As --help lists them. Each has a module in `commands`, with a function `command`, an `EXAMPLE` and maybe `USUAL`."""

NAMES = tuple(name for names in GROUPS.values() for name in names)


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

    def list_commands(self, ctx: Any) -> list[str]:
        return list(dict.fromkeys([*NAMES, *self._built]))

    def get_command(self, ctx: Any, cmd_name: str) -> Any:
        if cmd_name in NAMES and cmd_name not in self._built:
            module = _module(cmd_name)
            alone = typer.Typer(add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)
            alone.command(cmd_name, cls=Command)(module.command)
            command: Any = typer.main.get_command(alone)
            command.example, command.usual_flags = module.EXAMPLE, getattr(module, "USUAL", ())
            self.add_command(command)
        return self._built.get(cmd_name)

    def format_commands(self, ctx: Any, formatter: Any) -> None:
        """A long summary is wrapped, where typer would cut it off."""
        width = max(map(len, NAMES))
        for title, names in GROUPS.items():
            with formatter.section(title):
                formatter.write_dl([(name.ljust(width), _summary(name)) for name in names])


def _module(name: str) -> ModuleType:
    return import_module(f"agentmem_cli.commands.{name.replace('-', '_')}")


def _summary(name: str) -> str:
    return (inspect.getdoc(_module(name).command) or "").partition("\n")[0]
