"""Calls as mining compares them: by action and arguments, and for an error, by its message less its values."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from agentmem_compilers.guidelines.intake.guards import WITHHELD
from agentmem_stores.guidelines.records import Run, one_line
from agentmem_stores.privacy.redaction import PLACEHOLDER
from agentmem_stores.sources.trajectories.episode import CALL, Step
from agentmem_stores.sources.trajectories.failures import status_fields

WORDS = ""
"""The name under which a shell command's words, less its flags, count as one argument."""
_SHELLS = {
    *("bash", "shell", "sh", "terminal", "run", "execute_bash", "run_command", "run_shell_command"),
    *("exec_command", "shell_command", "execute_command"),
}
_ASIDES = {"think", "finish", "todowrite", "update_plan", "done", "submit", "attempt_completion"}
_LOOKUP = re.compile(
    r"(?:^|[_.])(?:get|list|search|find|read|show|view|lookup|fetch|query|calculate|grep|glob|ls|cat)(?:_|$)"
)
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

    @property
    def worked(self) -> bool:
        return self.result is not None and not self.failed

    @property
    def is_lookup(self) -> bool:
        return bool(_LOOKUP.search(re.sub(r"(?<=[a-z])(?=[A-Z])", "_", self.action).lower()))


@dataclass(frozen=True)
class Complaint:
    """`quote` is verbatim. `signature` is `message` with every value that could differ between tasks left out."""

    quote: str
    message: str
    signature: str


def calls_of(run: Run) -> list[Call]:
    """Without those that only think aloud."""
    calls, stretch = [], 0
    for number, step in enumerate(run.episode.steps, 1):
        stretch += step.kind == WITHHELD
        if step.kind == CALL and step.name and step.name.lower() not in _ASIDES:
            calls.append(Call(number, stretch, *_action(step), step.result, step.failed))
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
    elif lines and (WORDS not in call.arguments or _PREFIX.match(str(said).strip())):
        line = " ".join(lines[:2]) if lines[0].endswith(":") else lines[0]
    elif not (line := next(filter(_TELLING.search, lines), "")):
        return None
    quote = next((own for own in (line, *lines[:1]) if own in result), result.strip())[:_MAX_QUOTE]
    message = re.split(r"(?<=[a-z]{2})\. (?=[A-Z])", one_line(_PREFIX.sub("", line.removesuffix("</tool_use_error>"))))[
        0
    ]
    signature = _QUOTED_PHRASE.sub("…", message := message[: 4 * _MAX_MESSAGE].rstrip("."))
    for value in sorted(set(_texts(call.arguments)), key=lambda text: (-len(text), text)):
        if value in signature:
            signature = re.sub(rf"(?<!\w){re.escape(value)}(?!\w)", "…", signature)
    signature = re.sub(r"…(?:[\s,:]*…)+", "…", _VALUE.sub("…", signature))[:_MAX_MESSAGE]
    return Complaint(quote, message[:_MAX_MESSAGE], signature) if re.search(r"\w\w", signature) else None


def _action(step: Step) -> tuple[str, dict[str, Any]]:
    """A shell command is known by its program, and its flags are its arguments."""
    command = step.arguments.get("command", step.arguments.get("cmd"))
    words = re.sub(r"^(?:\s*cd \S+ *(?:&&|;)|\s*\w+=\S*\s)+", "", command).split() if isinstance(command, str) else []
    if not words or (step.name.lower() not in _SHELLS and step.name != words[0]):
        return step.name, step.arguments
    has_subcommand = (
        words[0] in ("git", "npm", "pip", "docker", "kubectl", "cargo", "go") and "".join(words[1:2]).isalpha()
    )
    action, rest = words[: 1 + has_subcommand], words[1 + has_subcommand :]
    flags = dict.fromkeys((word for word in rest if re.fullmatch(r"--?[a-zA-Z][\w-]*", word)), True)
    return " ".join(action).rpartition("/")[2][:60], flags | {WORDS: [word for word in rest if word not in flags]}


def _texts(value: object) -> Iterator[str]:
    if isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _texts(item)
    elif isinstance(value, str) and 3 <= len(value) <= _MAX_MESSAGE:
        yield value
