"""Error-then-fix pairs. Errors are grouped by their message, and the advice is what most of their fixes did."""

import json
import re
from collections.abc import Collection, Iterator, Sequence

from agentmem_compilers.guidelines.mining.calls import WORDS, Call, Complaint, complaint_of
from agentmem_compilers.guidelines.mining.sightings import Lesson, Sighting, Sightings, Topic
from agentmem_stores.guidelines.records import MINED, RECOVERY, Evidence, Finding, Run, key_of
from agentmem_stores.privacy.redaction import PLACEHOLDER

Change = tuple[str, ...]
"""One thing that a fix did, such as ("first", action) or ("rename", old, new)."""

FIX_WINDOW = 12
_ERROR, _FIXED = "error", ("fixed", "")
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


def errors_in(run: Run, calls: Sequence[Call]) -> Iterator[Sighting]:
    """Each has the actions that failed so, their messages, and the changes of the first fix."""
    told, errors = run.delivered + run.episode.instructions, dict[Topic, tuple[Evidence, list[tuple[str, str]]]]()
    for place, call in enumerate(calls):
        if not call.failed or not (complaint := complaint_of(call)):
            continue
        if f'"{complaint.signature}"' in told.replace('\\"', '"') or complaint.message in run.delivered:
            continue  # the agent had this very lesson, so the run is no fresh evidence for it
        # A message as vague as "not found" is another error for every tool.
        is_specific = len(re.findall(r"\w+", complaint.signature)) >= _SPECIFIC_WORDS
        topic = (_ERROR, complaint.signature, "" if is_specific else call.action)
        traits = errors.setdefault(topic, (Evidence(run.id, call.step, complaint.quote), []))[1]
        traits += [("action", call.action), ("message", complaint.message)]
        following = [later for later in calls[place + 1 : place + 1 + FIX_WINDOW] if later.stretch == call.stretch]
        if _FIXED not in traits and (changes := _fix(call, complaint, following, run.episode.task)):
            traits += [_FIXED, *(("change", json.dumps(change)) for change in sorted(changes))]
    return (Sighting(topic, *seen) for topic, seen in errors.items())


def with_related_errors(sightings: Sightings, topics: Collection[Topic]) -> set[Topic]:
    return {other for topic in topics if topic[0] == _ERROR for other in (topic, *_alike(sightings, topic))}


def error_lessons(sightings: Sightings, topics: Sequence[Topic]) -> Iterator[Lesson]:
    """An error that was never fixed is a lesson only if several tasks ran into it."""
    fixes = {topic: sightings.count(topic, _FIXED[0]) for topic in topics if topic[0] == _ERROR}
    members = {topic: [topic] for topic in fixes}
    for topic in fixes:
        # An argument that happens to be a word of the message gives one error a second signature.
        is_stray = not fixes[topic] and len(sightings.values(topic, "message", 2)) == 1
        if is_stray and (owners := [other for other in _alike(sightings, topic) if fixes[other]]):
            members[max(owners)] += members.pop(topic)
    for topic, together in members.items():
        if fixes[topic] or sightings.tasks(topic, limit=2) > 1:
            yield Lesson(_finding(sightings, together, fixes[topic]), together)


def _alike(sightings: Sightings, topic: Topic) -> list[Topic]:
    return [other for other in sightings.sharing(topic, "message") if other[2] == topic[2]]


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


def _finding(sightings: Sightings, topics: Sequence[Topic], fixes: int) -> Finding:
    """The first of `topics` gives the advice."""
    topic, is_shared = topics[0], sightings.tasks(*topics, limit=2) > 1
    signature, messages = topic[1], sightings.values(topic, "message", 2)
    common = {tuple(json.loads(change)) for change in sightings.commonest(topic, "change", over=fixes / 2)}
    # A value is advice only if the error asks for it, or if it mended several episodes of several tasks.
    is_general = is_shared and fixes > 1
    common -= {c for c in common if c[0] == "set" and not is_general and c[2].strip('"') not in messages[0]}
    exact = {change[1] for change in common if change[0] in ("set", "write")}
    changes = [c for c in common - _RETRY if c[0] not in ("check", "add") or c[1] not in exact]
    changes = sorted(changes, key=lambda change: (list(_CLAUSES).index(change[0]), change))[-_MAX_CLAUSES:]
    actions = sightings.commonest(topic, "action", limit=_MAX_ACTIONS + 1)
    called = " or ".join(f"`{action}`" for action in actions) if len(actions) <= _MAX_ACTIONS else "any tool"
    is_fixed_text = len(messages) == 1 and is_shared and not re.search(PLACEHOLDER, messages[0])
    message = f'"{messages[0] if is_fixed_text else signature}"'
    if changes:
        advice = " and ".join(_CLAUSES[kind].format(*parts).replace("``", "its arguments") for kind, *parts in changes)
        text = f"When you call {called}, {advice}, to avoid the error {message}."
    elif common:
        text = f"If {called} fails with {message}, try the same call again."
    else:
        text = f"Before you call {called}, make sure that it will not fail with {message}."
    firsts = (change[1] for change in changes if change[0] == "first")
    return Finding(
        key_of(*topic),
        text,
        trigger=f"{called} fails with {message}",
        type=RECOVERY,
        origin=MINED,
        cause=f"The error came in {sightings.episodes(*topics)} episode(s), and was fixed in {fixes}.",
        topic=actions[0],
        stances=tuple((f"order of {sorted([first, actions[0]])}", first) for first in firsts),
    )
