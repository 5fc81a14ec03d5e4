"""Writes docs/commands.md from the commands, and docs/python.md from the docstrings: `make reference`."""

import inspect
import re
import textwrap
from collections import defaultdict
from pathlib import Path

import typer

import agentmem
from agentmem.answering import LoadedAgent
from agentmem_cli.main import app

DOCS = Path(__file__).parents[1] / "docs"
PYTHON_NAMES = list(agentmem._MODULES)
_COMMANDS_OPENING = """# Command reference

`make reference` writes this page. [The page on CI](cli.md) has JSON keys, exit codes and `agentmem.yaml`.
"""
_PYTHON_OPENING = """# Python reference

`make reference` writes this page from the docstrings, and the tests run its examples in this order.

```python
import agentmem
```

- Each build has a function with its command's name, and its flags as keywords. `load` takes the flags of `ask`.
- A path may be a string. Nothing imports torch until a model is needed, and `agentmem.yaml` is not read.
- Nothing is printed. Warnings go to Python's `warnings`, unless you pass `progress`.
- Expected failures are in `agentmem.errors`: `InputError`, `ArtifactError`, `ModelError`, `GateError` and
  `PartialError`, which are all an `AgentmemError`. With `check=True`, a stale output raises `StaleError`.
"""


def pages():
    return {DOCS / "commands.md": command_reference(), DOCS / "python.md": python_reference()}


def command_reference():
    commands = typer.main.get_command(app).commands
    rows = {name: [*map(_flag_row, command.params)] for name, command in commands.items()}
    common = [row for row in rows["ask"] if all(row in others for others in rows.values())]
    parts = [_COMMANDS_OPENING, "## Every command\n", _table(common)]
    first_given = {}
    for name, command in commands.items():
        parts += [f"## {name}\n", " ".join(command.help.split()) + "\n", f"```sh\n{command.example}\n```\n"]
        parts += _rows_given_once(name, [row for row in rows[name] if row not in common], first_given)
    return "\n".join(parts)


def python_reference():
    rows = {name: _keyword_rows(getattr(agentmem, name)) for name in PYTHON_NAMES}
    functions = [
        rows[name] for name in PYTHON_NAMES if any(row[0] == "progress" for row in rows[name]) and name != "Memory"
    ]
    common = [row for row in rows["load"] if all(row in others for others in functions)]
    parts = [_PYTHON_OPENING, "## Keywords of every function but `attach`\n", _table(common)]
    first_given = {}
    for name in PYTHON_NAMES:
        parts += _entry(f"## {name}", getattr(agentmem, name))
        if rows[name] in functions:
            parts += _rows_given_once(name, [row for row in rows[name] if row not in common], first_given)
        else:
            parts += _table_if_any(rows[name])
        if owner := {"load": LoadedAgent, "Memory": agentmem.Memory}.get(name):
            for key, method in vars(owner).items():
                if not key.startswith("_"):
                    parts += _entry(f"### .{key}", method) + _table_if_any(_keyword_rows(method))
    return "\n".join(parts)


def sections(documented):
    """A docstring's text by its heading. What comes before the first heading is under the empty name."""
    first, *rest = re.split(r"(?m)^(Args|Returns|Example):\n", inspect.getdoc(documented))
    named = zip(rest[::2], rest[1::2], strict=True)
    return {"": first.strip()} | {name: textwrap.dedent(text).strip() for name, text in named}


def _entry(title, documented):
    text = sections(documented)
    parts = [f"{title}\n", text[""] + "\n"]
    parts += [f"```python\n{text['Example']}\n```\n"] if "Example" in text else []
    return parts + ([f"Returns: {text['Returns']}\n"] if "Returns" in text else [])


def _rows_given_once(owner, rows, first_given):
    """A flag or keyword that an earlier section has explained is only named, with a link to that section."""
    by_section = defaultdict(list)
    for row in rows:
        is_argument = row[0].isupper()
        by_section[owner if is_argument else first_given.setdefault(row, owner)].append(row)
    parts = _table_if_any(by_section.pop(owner, []))
    for section, shared in by_section.items():
        names = ", ".join(f"`{name}`" for name, _, _ in shared)
        parts.append(f"As for [`{section}`](#{section}): {names}.\n")
    return parts


def _table_if_any(rows):
    return [_table(rows)] if rows else []


def _keyword_rows(documented):
    parameters, rows = inspect.signature(documented).parameters, []
    for name, text in re.findall(r"(?m)^(\w+): (.*)", sections(documented).get("Args", "")):
        default = parameters[name].default
        rows.append((name, "required" if default is inspect.Parameter.empty else _shown(default), text))
    return rows


def _flag_row(parameter):
    is_flag = parameter.opts[0].startswith("-")
    spellings = ", ".join([*parameter.opts, *parameter.secondary_opts])
    name = spellings if is_flag else parameter.metavar or parameter.name.upper()
    return name, "required" if parameter.required else _shown(parameter.default), parameter.help


def _shown(default):
    return "" if default is None or default is False else str(default)


def _table(rows):
    lines = [f"| `{name}` | {default} | {text.replace('|', '&#124;')} |" for name, default, text in rows]
    return "\n".join(["| Name | Default | Meaning |", "|---|---|---|", *lines]) + "\n"


if __name__ == "__main__":
    for path, page in pages().items():
        path.write_text(page, "utf-8")
