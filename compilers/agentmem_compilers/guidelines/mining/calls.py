"""Tool calls in the form that the miners compare: an action, its arguments, and its error message."""

import ast
import re
import shlex
import warnings
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from agentmem_compilers.guidelines.intake.cleaning import WITHHELD
from agentmem_compilers.guidelines.mining.shell import ShellLine, shell_line
from agentmem_stores.guidelines.records import Run, one_line
from agentmem_stores.privacy.redaction import PLACEHOLDER
from agentmem_stores.sources.trajectories.episode import CALL, EpisodeStep, status_fields

_SHELLS = {
    *("bash", "shell", "sh", "terminal", "run", "execute_bash", "run_command", "run_shell_command"),
    *("exec_command", "shell_command", "execute_command"),
}
_BOOKKEEPING_TOOLS = {"think", "finish", "todowrite", "update_plan", "done", "submit", "attempt_completion"}
# When one of several parallel calls fails, Claude Code gives this result to the others.
_CANCELLED = "<tool_use_error>Sibling tool call errored</tool_use_error>"
_LOOKUP = re.compile(
    r"(?:^|[_.])(?:get|list|search|find|read|show|view|lookup|fetch|query|calculate|grep|glob|ls|cat)(?:_|$)"
)
_EDIT = re.compile(r"(?:^|_)(?:edit(?:or)?|write|patch|replace|(?:create|update)_file)(?:$|_(?:file|to|in|str|create))")
_READING_TOOLS = ("read", "read_file")
_EDITOR_COMMANDS = ("view", "create", "str_replace", "insert", "undo_edit")
_ERROR_WORDS = re.compile(
    r"(?i)error|fatal|fail|exception|not found|no such|cannot|can't|invalid|unknown|missing|unable"
)
_PREFIX = re.compile(r"(?i)^(?:</?tool_use_error>|error executing tool \S+|(?:error|fatal|exception)\s*[:!-]|\s)+")
_VALUE = re.compile(rf"\w*{PLACEHOLDER}|\S*[/\\]\S*\w|[$€£#-]?\b(?![a-z]+(?:_v)?\d\b)[\w.-]*\d(?:[\w.:-]*\w)?")
_QUOTED_PHRASE = re.compile(r"""(?<!\w)([`'"])(?:[^`'"]*\s[^`'"]*)(?:\1|$)(?!\w)""")
_FENCE = re.compile(r"^\s*```\w*")
_MAX_QUOTE = 200
_MAX_MESSAGE = 120
_LONG_VALUE = 40  # an argument with more characters is cut from an error that quotes it

_MAX_CODE = 2000  # characters; longer code is not parsed


@dataclass(frozen=True)
class Call:
    """A tool call, whose `step` counts from 1.

    Each withheld step starts a new `stretch`, and calls in different stretches are never compared.
    """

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
        name_fits = bool(_LOOKUP.search(_snake_case(self.action)))
        return (self.shell.only_reads or (name_fits and not self.shell.writes_file)) if self.shell else name_fits

    @property
    def is_edit(self) -> bool:
        """Whether the call changes a file's text."""
        return self.shell.writes_file if self.shell else is_editing_tool(self.action)


@dataclass(frozen=True)
class ErrorMessage:
    """The line of a failed call's result that says what went wrong.

    `quote` is verbatim. `signature` is `message` without any value that could differ between tasks.
    """

    quote: str
    message: str
    signature: str


def is_editing_tool(action: str) -> bool:
    return bool(_EDIT.search(_snake_case(action))) and not _LOOKUP.search(_snake_case(action))


def is_file_tool(action: str) -> bool:
    return is_editing_tool(action) or _snake_case(action) in _READING_TOOLS


def calls_of(run: Run) -> list[Call]:
    """Return a run's calls, without those that were cancelled, and those of tools that only think, plan or finish."""
    calls, stretch = [], 0
    for number, step in enumerate(run.episode.steps, 1):
        stretch += step.kind == WITHHELD
        was_run = step.kind == CALL and step.result != _CANCELLED
        if was_run and step.name and step.name.lower() not in _BOOKKEEPING_TOOLS:
            calls.append(_call(number, stretch, step))
    return calls


def error_of(call: Call) -> ErrorMessage | None:
    """Return a failed call's error, or None if its result does not say what went wrong, as when grep finds no match."""
    result = call.result or ""
    fields = status_fields(result.strip())
    output = next((v for name in ("error", "message", "stderr", "output") if (v := fields.get(name))), result)
    output = output.get("message", result) if isinstance(output, dict) else output
    output = str(output)
    given = [value for value in call.arguments.values() if isinstance(value, str)]
    for value in (value for value in given if len(value) > _LONG_VALUE):
        output = output.replace(value, "…")  # an editor's error quotes the code, over many lines
    lines = [line.strip() for line in output.split("\n") if re.search(r"\w", _FENCE.sub("", _PREFIX.sub("", line)))]
    if lines and any("Traceback" in line for line in lines):
        line = next((text for text in status_fields(lines[-1]).values() if isinstance(text, str)), lines[-1])
    elif lines and (not call.shell or _PREFIX.match(output.strip())):
        goes_on = lines[0].endswith(":") and not "".join(lines[1:2]).startswith('"')  # a key of JSON says little alone
        # An editor goes on with the code that it could not find, which differs from task to task.
        goes_on = goes_on and not (call.is_edit and any(lines[1:2] and lines[1] in text for text in given))
        line = " ".join(lines[:2]) if goes_on else lines[0].removesuffix(":")
    elif not (line := next((line for line in lines if _ERROR_WORDS.search(line) and "PASSED" not in line), "")):
        return None
    quote = next(
        (text for text in (line, *lines[:1], line.partition("…")[0]) if text and text in result), result.strip()
    )[:_MAX_QUOTE]
    cause = one_line(_PREFIX.sub("", line.removesuffix("</tool_use_error>"))).rpartition(" due to: ")[2]
    first, *later = re.split(r"(?<=[a-z]{2})\. (?=[A-Z])", cause)
    names_argument = (any(name in re.findall(r"\w+", sentence) for name in call.arguments) for sentence in later[:1])
    message = f"{first}. {later[0]}" if not call.shell and any(names_argument) else first
    signature = _QUOTED_PHRASE.sub("…", message := message[: 4 * _MAX_MESSAGE].rstrip("."))
    for value in sorted(
        set(texts_in(call.shell.operands if call.shell else call.arguments)), key=lambda text: (-len(text), text)
    ):
        if value in signature:
            signature = re.sub(rf"(?<!\w){re.escape(value)}(?!\w)", "…", signature)
    signature = re.sub(r"…(?:[\s,:]*…)+", "…", _VALUE.sub("…", signature))[:_MAX_MESSAGE]
    return ErrorMessage(quote, message[:_MAX_MESSAGE], signature) if re.search(r"\w\w", signature) else None


def _call(number: int, stretch: int, step: EpisodeStep) -> Call:
    """A shell command's action is its program. Each command of an editor tool is a separate action."""
    command, name = step.arguments.get("command", step.arguments.get("cmd")), step.name
    if isinstance(command, list) and all(isinstance(word, str) for word in command):
        command = command[-1] if command[1:2] in (["-c"], ["-lc"]) else shlex.join(command)
    is_shell = isinstance(command, str) and (name.lower() in _SHELLS or command.split()[:1] == [name])
    if is_shell and (shell := shell_line(command)):
        arguments = {"flags": list(shell.flags), "operands": list(shell.operands), "before": list(shell.preparation)}
        return Call(number, stretch, shell.action, arguments, step.result, step.failed, shell)
    if isinstance(code := step.arguments.get("code"), str) and (function := _single_call(code)):
        return Call(number, stretch, *function, step.result, step.failed)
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


def _single_call(code: str) -> tuple[str, dict[str, object]] | None:
    """Return the name and the keyword arguments of the one function that some Python calls, or None if it does more.

    An agent that acts by writing Python often writes just one call, which is then mined as a call of that function.
    """
    if len(code) > _MAX_CODE:
        return None
    with suppress(SyntaxError, ValueError, RecursionError, MemoryError), warnings.catch_warnings(action="ignore"):
        match ast.parse(code.strip()).body:
            case [ast.Expr(ast.Call(ast.Name("print"), [call], []))] | [ast.Expr(call)] | [ast.Assign(_, call)]:
                if isinstance(call, ast.Call) and not call.args:
                    return ast.unparse(call.func), {word.arg or "**": _value(word.value) for word in call.keywords}
    return None


def _value(node: ast.expr) -> object:
    """A string, a number or a truth value as itself, and anything else as its source."""
    is_plain = isinstance(node, ast.Constant) and isinstance(node.value, str | int | float)
    return ast.literal_eval(node) if is_plain else ast.unparse(node)
