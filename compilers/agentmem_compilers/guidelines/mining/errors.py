"""Error-then-fix pairs. Errors are grouped by their message, and the advice is what most of their fixes did."""

import json
import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from agentmem_compilers.guidelines.mining.calls import WORDS, Call, Complaint, complaint_of
from agentmem_stores.guidelines.records import MINED, RECOVERY, Evidence, Finding, Run, key_of
from agentmem_stores.privacy.redaction import PLACEHOLDER

Change = tuple[str, ...]
"""One thing that a fix did, such as ("first", action) or ("rename", old, new)."""

FIX_WINDOW = 12
_SPECIFIC_WORDS, _MAX_CLAUSES, _MAX_VALUE, _MAX_ACTIONS = 4, 3, 40, 3
_CLAUSES = {
    "instead": "call `{}` instead",
    "first": "first call `{}`",
    "rename": "pass `{1}` instead of `{0}`",
    "set": "pass `{}={}`",
    "add": "pass `{}`",
    "drop": "leave out `{}`",
    "write": "write `{}` as {}",
    "check": "check `{}`",
}


@dataclass
class _Error:
    """`fixes` has the changes of the first fix in each episode."""

    evidence: dict[str, Evidence] = field(default_factory=dict)
    tasks: set[str] = field(default_factory=set)
    actions: Counter[str] = field(default_factory=Counter)
    messages: set[str] = field(default_factory=set)
    fixes: dict[str, set[Change]] = field(default_factory=dict)


class ErrorMiner:
    def __init__(self) -> None:
        self._errors: defaultdict[tuple[str, str], _Error] = defaultdict(_Error)

    def add(self, run: Run, calls: Sequence[Call]) -> None:
        told = run.delivered + run.episode.instructions
        for place, call in enumerate(calls):
            if not call.failed or not (complaint := complaint_of(call)):
                continue
            if f'"{complaint.signature}"' in told.replace('\\"', '"') or complaint.message in run.delivered:
                continue  # the agent had this very lesson, so the run is no fresh evidence for it
            # A message as vague as "not found" is another error for every tool.
            is_specific = len(re.findall(r"\w+", complaint.signature)) >= _SPECIFIC_WORDS
            error = self._errors[complaint.signature, "" if is_specific else call.action]
            error.evidence.setdefault(run.id, Evidence(run.id, call.step, complaint.quote))
            error.tasks.add(run.task)
            error.actions[call.action] += 1
            error.messages.add(complaint.message)
            following = [own for own in calls[place + 1 : place + 1 + FIX_WINDOW] if own.stretch == call.stretch]
            if run.id not in error.fixes and (changes := _fix(call, complaint, following, run.episode.task)):
                error.fixes[run.id] = changes

    def findings(self) -> Iterator[Finding]:
        """An error that was never fixed is a lesson only if several tasks ran into it."""
        # An argument that happens to be a word of the message gives one error a second signature.
        owners = {(own, action): e for (_, action), e in sorted(self._errors.items()) if e.fixes for own in e.messages}
        for (signature, action), error in sorted(self._errors.items()):
            if not error.fixes and len(error.messages) == 1 and (owner := owners.get((min(error.messages), action))):
                owner.evidence = self._errors.pop((signature, action)).evidence | owner.evidence
                owner.tasks |= error.tasks
        for (signature, action), error in self._errors.items():
            if error.fixes or len(error.tasks) > 1:
                yield _finding(key_of("error", signature, action), signature, error)


def _fix(failure: Call, complaint: Complaint, following: Sequence[Call], task: str) -> set[Change]:
    """What lay between a failed call and the next one of its action that worked. Empty if nothing fixed it."""
    between: list[Call] = []
    for call in following:
        if call.action != failure.action:
            between += [call] if call.worked else []
        elif call.worked:
            earlier = {("first", step.action) for step in between if _helps(step, failure)}
            return earlier | set(_changes(failure, call, task)) or (
                {("first", between[-1].action)} if between else _RETRY
            )
        elif (
            (again := complaint_of(call))
            and again.signature == complaint.signature
            and call.arguments != failure.arguments
        ):
            return set()  # the later failure is nearer to the fix
    if between and re.search(rf"\b{re.escape(between[0].action)}\b", complaint.message):
        return {("first" if re.search(r"\b(first|before)\b", complaint.message) else "instead", between[0].action)}
    if between and between[0].arguments == failure.arguments and _is_not_installed(failure.action, complaint):
        return {("instead", between[0].action)}
    return set()


_RETRY: set[Change] = {("retry",)}


def _helps(call: Call, failure: Call) -> bool:
    """Looking around in a shell is no part of a fix, unless it reads the file that another tool failed on."""
    if call.arguments == failure.arguments or not (WORDS in call.arguments and call.is_lookup):
        return True
    words, failed_on = call.arguments[WORDS], json.dumps(failure.arguments, ensure_ascii=False)
    return WORDS not in failure.arguments and bool(words) and words[-1] in failed_on


def _is_not_installed(program: str, complaint: Complaint) -> bool:
    """As zsh, and as bash and dash, say it."""
    name = re.escape(program)
    return bool(re.search(rf"not found: {name}$|\b{name}: (?:command )?not found", complaint.message))


def _changes(failure: Call, fix: Call, task: str) -> Iterator[Change]:
    old, new = failure.arguments, fix.arguments
    dropped = [name for name in old if name not in new]
    for name, value in new.items():
        if name in old and value == old[name]:
            continue
        if former := next((own for own in dropped if old[own] == value and value is not True), None):
            dropped.remove(former)
            yield "rename", former, name
            continue
        yield ("check" if name in old else "add"), name
        shown = json.dumps(value, ensure_ascii=False)
        if len(shown) > _MAX_VALUE or re.search(PLACEHOLDER, shown) or WORDS in new:
            continue
        if isinstance(value, str) and (before := str(old.get(name, ""))) and before in value:
            yield "write", name, json.dumps(value.replace(before, f"<{name}>"), ensure_ascii=False)
        elif not isinstance(value, dict | list) and str(value).casefold() not in task.casefold():
            yield "set", name, shown
    yield from (("drop", name) for name in dropped)


def _finding(key: str, signature: str, error: _Error) -> Finding:
    counts = Counter(change for changes in error.fixes.values() for change in changes)
    common = {change for change, count in counts.items() if 2 * count > len(error.fixes)}
    # A value is advice only if the error asks for it, or if it mended several episodes of several tasks.
    is_general = len(error.tasks) > 1 and len(error.fixes) > 1
    common -= {c for c in common if c[0] == "set" and not is_general and c[2].strip('"') not in min(error.messages)}
    exact = {change[1] for change in common if change[0] in ("set", "write")}
    changes = [c for c in common - _RETRY if c[0] not in ("check", "add") or c[1] not in exact]
    changes = sorted(changes, key=lambda change: (list(_CLAUSES).index(change[0]), change))[-_MAX_CLAUSES:]
    actions = sorted(error.actions, key=lambda action: (-error.actions[action], action))
    called = " or ".join(f"`{action}`" for action in actions) if len(actions) <= _MAX_ACTIONS else "any tool"
    is_fixed_text = (
        len(error.messages) == 1 and len(error.tasks) > 1 and not re.search(PLACEHOLDER, min(error.messages))
    )
    message = f'"{min(error.messages) if is_fixed_text else signature}"'
    if changes:
        advice = " and ".join(_CLAUSES[kind].format(*parts).replace("``", "its arguments") for kind, *parts in changes)
        text = f"When you call {called}, {advice}, to avoid the error {message}."
    elif common:
        text = f"If {called} fails with {message}, try the same call again."
    else:
        text = f"Before you call {called}, make sure that it will not fail with {message}."
    firsts = (change[1] for change in changes if change[0] == "first")
    return Finding(
        key,
        text,
        trigger=f"{called} fails with {message}",
        type=RECOVERY,
        origin=MINED,
        cause=f"The error came in {len(error.evidence)} episode(s), and was fixed in {len(error.fixes)}.",
        topic=actions[0],
        evidence=tuple(error.evidence.values()),
        stances=tuple((f"order of {sorted([first, actions[0]])}", first) for first in firsts),
    )
