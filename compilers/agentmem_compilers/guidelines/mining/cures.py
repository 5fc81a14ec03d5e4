"""Working out which change fixed a failed call.

A plain retry is no cure. Neither is editing code until the tests pass, since that edit would not help another task.
"""

import json
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from difflib import SequenceMatcher

from agentmem_compilers.guidelines.mining.calls import Call, ErrorMessage, error_of, texts_in
from agentmem_compilers.guidelines.mining.shell import ShellLine
from agentmem_compilers.guidelines.tooling import are_rivals
from agentmem_stores.privacy.redaction import PLACEHOLDER

Change = tuple[str, ...]
"""One change that a fix made, such as ("first", action) or ("rename", old, new)."""

FIX_WINDOW = 12  # the calls after a failure in which its fix is sought
FILE = re.compile(r"[\w/.~-]*\w\.[a-zA-Z]{1,5}")
_MAX_VALUE = 40
_MAX_COMMAND = 80
_TYPO_LIKENESS = 0.8
_SETUP_COMMAND = re.compile(
    r"\b(?:install|init|build|up|start|migrate|generate|activate|mkdir|sync|fetch|pull|add|chmod|configure|make"
    r"|compile|update|create|login|export|source|ci|stash|checkout|develop|submodule)\b"
)
_MISSING = re.compile(r"(?i)no module named|cannot find (?:module|package)|not found|not installed")
_TRANSIENT = re.compile(r"(?i)timed? ?out|temporar|try again|rate limit|connection reset|\b(?:429|50[234])\b")
_VERBOSITY = re.compile(r"-(?:v+|q+|x|s)|--(?:verbose|quiet|debug)")


@dataclass(frozen=True)
class Cure:
    """How a failure was fixed.

    `calls` made the `changes`, and the last of them is the call that worked. `lost_calls` is the number of calls from
    the failure to that one.
    """

    changes: frozenset[Change]
    calls: Sequence[Call]
    lost_calls: int
    is_typo: bool = False


def cure_of(failure: Call, error: ErrorMessage, following: Sequence[Call], task: str) -> Cure | None:
    between: list[Call] = []
    for lost, call in enumerate(following, 1):
        if call.action != failure.action and call.worked:
            if not any(earlier.is_edit for earlier in between) and _replaces(call, failure, error):
                return Cure(frozenset([("instead", call.action)]), [call], lost, _is_typo(failure.action, call.action))
            between.append(call)
        elif call.action == failure.action and call.worked:
            changes, causes = _what_changed(failure, error, between, call, task)
            is_typo = any(change[0] == "rename" and _is_typo(*change[1:]) for change in changes)
            return Cure(frozenset(changes), [*causes, call], lost, is_typo) if changes else None
        elif call.action == failure.action and call.arguments != failure.arguments and _fails_alike(call, error):
            return None  # the later failure is nearer to the fix
    if between and not failure.shell and _is_named(between[0], error):
        kind = "first" if re.search(r"\b(first|before)\b", error.message) else "instead"
        return Cure(frozenset([(kind, between[0].action)]), between[:1], 1)
    return None


def stated_change(failure: Call, error: ErrorMessage) -> Change | None:
    """The cure that a tool's error spells out. It names only a tool or an argument, so it cannot plant a command."""
    if failure.shell:
        return None
    if match := re.search(r"(?i)\b(?:call|use) `?([a-z]\w*_\w+)`? (first|instead)\b", error.message):
        return match[2].lower(), match[1]
    for name in map(re.escape, failure.arguments):
        if match := re.search(rf"\b({name})\W* (?:is now (?:named|called)|was renamed to) \W?(\w+)", error.message):
            return "rename", match[1], match[2]
        if match := re.search(rf"\b({name})\b[\w ]* must start with ['\"`]?([\w#-]{{1,8}})['\"`]?$", error.message):
            return "write", match[1], f'"{match[2]}<{match[1]}>"'
    return None


def _fails_alike(call: Call, error: ErrorMessage) -> bool:
    return (again := error_of(call)) is not None and again.signature == error.signature


def _replaces(call: Call, failure: Call, error: ErrorMessage) -> bool:
    """Check if another program did the same job, as `python3` does for `python`, or `uv run pytest` for `pytest`."""
    old, new = failure.shell, call.shell
    if not (old and new) or old.operands != new.operands or new.only_reads != old.only_reads:
        return False
    name = re.escape(old.program)
    # zsh puts the name last, and bash and dash put it first.
    is_absent = re.search(rf"not found: {name}$|\b{name}: (?:command )?not found", error.message)
    has_same_job = old.action.partition(" ")[2] == new.action.partition(" ")[2]
    return old.tool == new.tool or (has_same_job and (bool(is_absent) or are_rivals(old.program, new.program)))


def _what_changed(
    failure: Call, error: ErrorMessage, between: Sequence[Call], fix: Call, task: str
) -> tuple[set[Change], list[Call]]:
    """Return the changes between the failure and the fix, and the calls in between that made them."""
    if not failure.is_edit and any(call.is_edit for call in between):
        installs = [call for call in between if call.shell and re.search(r"\b(?:install|sync|add)\b", call.shell.tool)]
        is_missing = _MISSING.search(error.message)
        return _commands_run([call for call in installs if is_missing and call.shell and call.shell.program != "git"])
    if failure.shell and fix.shell:
        return _shell_changes(failure.shell, failure.result or "", between, fix.shell)
    changes = set(_argument_changes(failure, fix, task))
    # A later call differs in many ways. If the error names some of the changed arguments, the others cured nothing.
    changes = {change for change in changes if _names(error, change[1:]) or change[0] == "rename"} or changes
    if not changes and _TRANSIENT.search(error.message):
        return set(), []
    new_values = set(texts_in(fix.arguments)) - set(texts_in(failure.arguments))
    causes = [
        call
        for call in between
        if _is_named(call, error)
        or _reads_file_of(call, failure)
        or (call.is_lookup and not call.shell and any(value in (call.result or "") for value in new_values))
    ]
    if not causes and failure.arguments == fix.arguments:
        alike = [call for call in between if set(texts_in(call.arguments)) & set(texts_in(failure.arguments))]
        causes = [call for call in alike or between if not (call.shell and call.is_lookup)][-1:]
    return changes | {("first", call.action) for call in causes}, causes


def _shell_changes(
    old: ShellLine, error_output: str, between: Sequence[Call], new: ShellLine
) -> tuple[set[Change], list[Call]]:
    """A command with other operands, such as a narrower test, is no cure unless the error named a changed flag."""
    added, dropped = (sorted(set(having.flags) - set(lacking.flags)) for having, lacking in ((new, old), (old, new)))
    flags: set[Change] = {("add", flag) for flag in added} | {("drop", flag) for flag in dropped}
    if named := {change for change in flags if re.search(rf"(?<![\w-]){re.escape(change[1])}(?![\w-])", error_output)}:
        return named, []
    if old.operands != new.operands:
        return set(), []
    prepared = [part for part in new.preparation if part not in old.preparation and _is_quotable(part)]
    if prepared := [_for_any_file(part, old.operands) for part in prepared if not re.match(r"(?:cd|pushd) [/~]", part)]:
        return {("variable" if re.match(r"\w+=", part) else "run", part) for part in prepared}, []
    setting_up = [
        call for call in between if call.shell and not call.is_lookup and _SETUP_COMMAND.search(call.shell.text)
    ]
    if setting_up and not _TRANSIENT.search(error_output):
        return _commands_run(setting_up, old.operands)
    is_only_change = not dropped and all(call.is_lookup for call in between) and not _TRANSIENT.search(error_output)
    return {("add", flag) for flag in added if is_only_change and not _VERBOSITY.fullmatch(flag)}, []


def _commands_run(calls: Sequence[Call], operands: Sequence[str] = ()) -> tuple[set[Change], list[Call]]:
    """Credit only the last command, since the agent was not satisfied with the ones before it."""
    last = calls[-1].shell if calls else None
    if not (last and _is_quotable(last.text)):
        return set(), []
    return {("run", _for_any_file(last.text, operands))}, [calls[-1]]


def _for_any_file(command: str, operands: Sequence[str]) -> str:
    """Put FILE for each file among the failed command's operands, since another task will have other files."""
    return " ".join("FILE" if word in operands and FILE.fullmatch(word) else word for word in command.split(" "))


def _argument_changes(failure: Call, fix: Call, task: str) -> Iterator[Change]:
    old, new = failure.arguments, fix.arguments
    dropped = [name for name in old if name not in new]
    for name, value in new.items():
        if name in old and (value == old[name] or _is_typo(old[name], value)):
            continue
        if former := next((other for other in dropped if old[other] == value and value is not True), None):
            dropped.remove(former)
            yield "rename", former, name
            continue
        shown, before = json.dumps(value, ensure_ascii=False), str(old.get(name, ""))
        is_quotable = len(shown) <= _MAX_VALUE and not re.search(PLACEHOLDER, shown)
        if is_quotable and isinstance(value, str) and before and before in value:
            yield "write", name, json.dumps(value.replace(before, f"<{name}>"), ensure_ascii=False)
        elif name in old and failure.is_lookup:
            continue  # looking up something else cures nothing
        elif is_quotable and not isinstance(value, dict | list) and str(value).casefold() not in task.casefold():
            yield "set", name, shown
        yield ("check" if name in old else "add"), name
    yield from (("drop", name) for name in dropped)


def _names(error: ErrorMessage, names: Sequence[str]) -> bool:
    return any(re.search(rf"(?<![\w-]){re.escape(name)}(?![\w-])", error.message) for name in names)


def _is_named(call: Call, error: ErrorMessage) -> bool:
    return not call.shell and _names(error, [call.action])


def _reads_file_of(call: Call, failure: Call) -> bool:
    """Return whether the call read the file that a failed edit tried to change."""
    read = call.shell.operands[-1:] if call.shell else [*texts_in(call.arguments)]
    edited = json.dumps(failure.arguments, ensure_ascii=False)
    return failure.is_edit and call.is_lookup and any(re.search(r"[./]", path) and path in edited for path in read)


def _is_typo(wrong: object, right: object) -> bool:
    """Return whether two words differ in only a letter or two.

    `python3` for `python` is another program, and 12 for 13 is another id, so neither is a typo.
    """
    if not (isinstance(wrong, str) and isinstance(right, str)) or max(len(wrong), len(right)) > 4 * _MAX_VALUE:
        return False
    if re.findall(r"\d", wrong) != re.findall(r"\d", right) or (wrong in right and len(right) > len(wrong) + 1):
        return False
    return not are_rivals(wrong, right) and SequenceMatcher(None, wrong, right).ratio() >= _TYPO_LIKENESS


def _is_quotable(command: str) -> bool:
    return len(command) <= _MAX_COMMAND and not re.search(rf"{PLACEHOLDER}|[`\n]|\bsudo\b", command)
