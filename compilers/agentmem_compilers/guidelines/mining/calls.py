"""Calls as mining compares them: by action and arguments, and for an error, by its message less its values."""

import re
import shlex
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from agentmem_compilers.guidelines.intake.guards import WITHHELD
from agentmem_compilers.guidelines.mining.shell import ShellLine, shell_line
from agentmem_stores.guidelines.records import Run, one_line
from agentmem_stores.privacy.redaction import PLACEHOLDER
from agentmem_stores.sources.trajectories.episode import CALL, Step
from agentmem_stores.sources.trajectories.failures import status_fields

_SHELLS = {
    *("bash", "shell", "sh", "terminal", "run", "execute_bash", "run_command", "run_shell_command"),
    *("exec_command", "shell_command", "execute_command"),
}
_ASIDES = {"think", "finish", "todowrite", "update_plan", "done", "submit", "attempt_completion"}
_LOOKUP = re.compile(
    r"(?:^|[_.])(?:get|list|search|find|read|show|view|lookup|fetch|query|calculate|grep|glob|ls|cat)(?:_|$)"
)
_EDIT = re.compile(r"(?:^|_)(?:edit(?:or)?|write|patch|replace|(?:create|update)_file)(?:$|_(?:file|to|in|str|create))")
_EDITOR_COMMANDS = ("view", "create", "str_replace", "insert", "undo_edit")
_TELLING = re.compile(r"(?i)error|fatal|fail|exception|not found|no such|cannot|can't|invalid|unknown|missing|unable")
_PREFIX = re.compile(r"(?i)^(?:</?tool_use_error>|error executing tool \S+|(?:error|fatal|exception)\s*[:!-]|\s)+")
_VALUE = re.compile(rf"\w*{PLACEHOLDER}|\S*[/\\]\S*\w|[$€£#-]?\b(?![a-z]+(?:_v)?\d\b)[\w.-]*\d(?:[\w.:-]*\w)?")
_QUOTED_PHRASE = re.compile(r"""(?<!\w)([`'"])(?:[^`'"]*\s[^`'"]*)(?:\1|$)(?!\w)""")
_MAX_QUOTE, _MAX_MESSAGE = 200, 120


@dataclass(frozen=True)
class Call:
    """`step` counts from 1. Nothing is compared across a withheld step, so each starts a new `stretch`."""

    step: int
    stretch: int
    action: str
    arguments: dict[str, Any]
    result: str | None
    failed: bool
    shell: ShellLine | None = None

    @property
    def worked(self) -> bool:
        return self.result is not None and not self.failed

    @property
    def is_lookup(self) -> bool:
        is_named_so = bool(_LOOKUP.search(_snake_case(self.action)))
        return (self.shell.only_reads or (is_named_so and not self.shell.writes_file)) if self.shell else is_named_so

    @property
    def is_edit(self) -> bool:
        """Whether it changes a file's text."""
        return self.shell.writes_file if self.shell else is_editing_tool(self.action)


@dataclass(frozen=True)
class Complaint:
    """`quote` is verbatim. `signature` is `message` with every value that could differ between tasks left out."""

    quote: str
    message: str
    signature: str


def is_editing_tool(action: str) -> bool:
    return bool(_EDIT.search(_snake_case(action))) and not _LOOKUP.search(_snake_case(action))


def calls_of(run: Run) -> list[Call]:
    """Without those that only think aloud."""
    calls, stretch = [], 0
    for number, step in enumerate(run.episode.steps, 1):
        stretch += step.kind == WITHHELD
        if step.kind == CALL and step.name and step.name.lower() not in _ASIDES:
            calls.append(_call(number, stretch, step))
    return calls


def complaint_of(call: Call) -> Complaint | None:
    """None if the result says nothing of what went wrong, as when grep finds no match."""
    result = call.result or ""
    fields = status_fields(result.strip())
    said = next((v for name in ("error", "message", "stderr", "output") if (v := fields.get(name))), result)
    said = said.get("message", result) if isinstance(said, dict) else said
    lines = [line.strip() for line in str(said).split("\n") if _PREFIX.sub("", line).strip("` ")]
    if lines and any("Traceback" in line for line in lines):
        line = next((text for text in status_fields(lines[-1]).values() if isinstance(text, str)), lines[-1])
    elif lines and (not call.shell or _PREFIX.match(str(said).strip())):
        line = " ".join(lines[:2]) if lines[0].endswith(":") else lines[0]
    elif not (line := next((line for line in lines if _TELLING.search(line) and "PASSED" not in line), "")):
        return None
    quote = next((own for own in (line, *lines[:1]) if own in result), result.strip())[:_MAX_QUOTE]
    message = re.split(r"(?<=[a-z]{2})\. (?=[A-Z])", one_line(_PREFIX.sub("", line.removesuffix("</tool_use_error>"))))[
        0
    ]
    signature = _QUOTED_PHRASE.sub("…", message := message[: 4 * _MAX_MESSAGE].rstrip("."))
    for value in sorted(
        set(texts_in(call.shell.operands if call.shell else call.arguments)), key=lambda text: (-len(text), text)
    ):
        if value in signature:
            signature = re.sub(rf"(?<!\w){re.escape(value)}(?!\w)", "…", signature)
    signature = re.sub(r"…(?:[\s,:]*…)+", "…", _VALUE.sub("…", signature))[:_MAX_MESSAGE]
    return Complaint(quote, message[:_MAX_MESSAGE], signature) if re.search(r"\w\w", signature) else None


def _call(number: int, stretch: int, step: Step) -> Call:
    """A shell command is known by its program. An editor with several commands is as many tools."""
    command, name = step.arguments.get("command", step.arguments.get("cmd")), step.name
    if isinstance(command, list) and all(isinstance(word, str) for word in command):
        command = command[-1] if command[1:2] in (["-c"], ["-lc"]) else shlex.join(command)
    is_shell = isinstance(command, str) and (name.lower() in _SHELLS or command.split()[:1] == [name])
    if is_shell and (shell := shell_line(command)):
        arguments = {"flags": list(shell.flags), "operands": list(shell.operands), "before": list(shell.preparation)}
        return Call(number, stretch, shell.action, arguments, step.result, step.failed, shell)
    if command in _EDITOR_COMMANDS:
        arguments = {key: value for key, value in step.arguments.items() if key != "command"}
        return Call(number, stretch, f"{name} {command}", arguments, step.result, step.failed)
    return Call(number, stretch, name, step.arguments, step.result, step.failed)


def _snake_case(action: str) -> str:
    return re.sub(r"(?<=[a-z])(?=[A-Z])| ", "_", action).lower()


def texts_in(value: object) -> Iterator[str]:
    if isinstance(value, dict | list | tuple):
        for item in value.values() if isinstance(value, dict) else value:
            yield from texts_in(item)
    elif isinstance(value, str) and 3 <= len(value) <= _MAX_MESSAGE:
        yield value
