"""Mining wasted calls: errors with their fixes, and calls that were repeated to the same result.

Errors are grouped by their message, and the advice is what most fixes did.
"""

import json
import re
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass

from agentmem_compilers.guidelines.mining.calls import Call, ErrorMessage, error_of, is_file_tool
from agentmem_compilers.guidelines.mining.cures import FIX_WINDOW, Cure, cure_of, stated_change
from agentmem_compilers.guidelines.mining.trials import CONFIDENCE
from agentmem_stores.guidelines.findings import MinedFinding
from agentmem_stores.guidelines.records import MINED, OPTIMIZATION, RECOVERY, Evidence, Finding, Run, key_of
from agentmem_stores.guidelines.sightings import Sighting, Sightings, Topic
from agentmem_stores.privacy.redaction import PLACEHOLDER

_ERROR = "error"
_SPECIFIC_WORDS = 4
_MAX_CLAUSES = 3
_MAX_ACTIONS = 3  # advice about more tools says "any tool"
_CLAUSES = {
    "instead": "call `{}` instead",
    "first": "first call `{}`",
    "run": "first run `{}`",
    "variable": "set `{}`",
    "rename": "pass `{1}` instead of `{0}`",
    "set": "pass `{}={}`",
    "add": "pass `{}`",
    "drop": "leave out `{}`",
    "write": "write `{}` as {}",
    "check": "check `{}`",
}

_REPEAT = "repeat"
_REPEAT_WORDINGS = {  # (text, trigger, cause), by whether the call failed
    True: (
        "Do not repeat a failed call with the same arguments. Change what the error names, or tell the user.",
        "a call has failed",
        "The same call failed again in the same way.",
    ),
    False: (
        "Reuse the result of a lookup that you already made, unless something has changed since.",
        "about to look something up again",
        "The same lookup gave the same result.",
    ),
}


@dataclass(frozen=True)
class Failure:
    topic: Topic
    call: Call
    error: ErrorMessage
    cure: Cure | None

    @property
    def is_told(self) -> bool:
        """Whether the agent's own file tool names the cure in its error, and so gives it whenever it is needed."""
        if not (self.cure and is_file_tool(self.call.action)):
            return False
        cures = {name.casefold() for kind, name, *_ in self.cure.changes if kind != "check"}
        return not cures.isdisjoint(re.findall(r"\w+", (self.call.result or "").casefold()))


def failures(run: Run, calls: Sequence[Call]) -> Iterator[Failure]:
    prompt = run.delivered + run.episode.instructions
    for index, call in enumerate(calls):
        if not call.failed or not (error := error_of(call)):
            continue
        if f'"{error.signature}"' in prompt.replace('\\"', '"') or error.message in run.delivered:
            continue  # the agent had been given this advice, so the run is not new evidence for it
        topic = (_ERROR, error.signature, "" if is_specific(error.signature) else call.action)
        following = [later for later in calls[index + 1 : index + 1 + FIX_WINDOW] if later.stretch == call.stretch]
        yield Failure(topic, call, error, cure_of(call, error, following, run.episode.task))


def errors_in(run: Run, calls: Sequence[Call]) -> Iterator[Sighting]:
    """Yield a sighting for each error. Its traits are the failed actions, their messages, and the first cure."""
    by_topic: dict[Topic, list[Failure]] = {}
    for failure in failures(run, calls):
        by_topic.setdefault(failure.topic, []).append(failure)
    for topic, alike in by_topic.items():
        traits = [
            trait
            for failure in alike
            for trait in (("action", failure.call.action), ("message", failure.error.message))
        ]
        if any(failure.is_told for failure in alike):
            traits.append(("told", ""))
        if cure := next((failure.cure for failure in alike if failure.cure), None):
            traits.append(("fixed", str(cure.lost_calls)))
            if cure.is_typo:
                traits.append(("typo", ""))
            if any(change[0] != "check" for change in cure.changes):
                traits.append(("cure", json.dumps(sorted(cure.changes))))
            traits += [("change", json.dumps(change)) for change in sorted(cure.changes)]
        elif change := stated_change(alike[0].call, alike[0].error):
            traits += [("stated", json.dumps([change]))]
        yield Sighting(topic, Evidence(run.id, alike[0].call.step, alike[0].error.quote), traits)


def with_related_errors(sightings: Sightings, topics: Collection[Topic]) -> set[Topic]:
    return {other for topic in topics if topic[0] == _ERROR for other in (topic, *_alike(sightings, topic))}


def error_findings(sightings: Sightings, topics: Sequence[Topic]) -> Iterator[MinedFinding]:
    """Yield a finding for each error that was cured, or that spells out its cure in several tasks."""
    fixes = {topic: sightings.count_traits(topic, "fixed") for topic in topics if topic[0] == _ERROR}
    members = {topic: [topic] for topic in fixes}
    for topic in fixes:
        # An argument that happens to be a word of the message gives one error a second signature.
        is_stray = not fixes[topic] and len(sightings.values(topic, "message", 2)) == 1
        if is_stray and (owners := [other for other in _alike(sightings, topic) if fixes[other]]):
            members[max(owners)] += members.pop(topic)
    for topic, together in members.items():
        is_stated = sightings.count_traits(topic, "stated") and sightings.count_tasks(topic, limit=2) > 1
        if (fixes[topic] or is_stated) and (finding := _finding(sightings, together, fixes[topic])):
            yield MinedFinding(finding, together)


def _alike(sightings: Sightings, topic: Topic) -> list[Topic]:
    return [other for other in sightings.sharing(topic, "message") if other[2] == topic[2]]


def is_specific(signature: str) -> bool:
    """Return whether a message identifies an error. One as vague as "not found" means something else for each tool."""
    return len(re.findall(r"\w+", signature)) >= _SPECIFIC_WORDS


def _finding(sightings: Sightings, topics: Sequence[Topic], fixes: int) -> Finding | None:
    """The advice comes from the first of `topics`. The others only add evidence."""
    topic, is_shared = topics[0], sightings.count_tasks(*topics, limit=2) > 1
    signature, messages = topic[1], sightings.values(topic, "message", 2)
    common = {tuple(json.loads(change)) for change in sightings.commonest(topic, "change", over=fixes / 2)}
    if not common:  # no change is shared by most fixes, so the commonest whole cure is used
        cures = sightings.commonest(topic, "cure" if fixes else "stated", limit=1)
        common = {tuple(change) for cure in cures for change in json.loads(cure)}
    # A value is advice only if the error asks for it, or if it fixed several episodes of several tasks.
    is_general = is_shared and fixes > 1
    common -= {c for c in common if c[0] == "set" and not is_general and c[2].strip('"') not in messages[0]}
    exact = {change[1] for change in common if change[0] in ("set", "write")}
    changes = [c for c in common if c[0] not in ("check", "add") or c[1] not in exact]
    changes = sorted(changes, key=lambda change: (list(_CLAUSES).index(change[0]), change))[-_MAX_CLAUSES:]
    # Advice to check an argument helps only if the error says what to check, and if several tasks got it wrong.
    is_vague = all(change[0] == "check" for change in changes) and not (is_shared and is_specific(signature))
    if is_vague or not changes or (sightings.count_traits(topic, "typo") and not is_shared):
        return None
    actions = sightings.commonest(topic, "action", limit=_MAX_ACTIONS + 1)
    called = " or ".join(f"`{action}`" for action in actions) if len(actions) <= _MAX_ACTIONS else "any tool"
    is_fixed_text = len(messages) == 1 and is_shared and not re.search(PLACEHOLDER, messages[0])
    message = f'"{messages[0] if is_fixed_text else signature}"'
    advice = " and ".join(_CLAUSES[kind].format(*parts) for kind, *parts in changes)
    firsts = (change[1] for change in changes if change[0] == "first")
    is_told = sightings.count_traits(topic, "told") > 0
    return Finding(
        key_of(*topic),
        f"When you call {called}, {advice}, to avoid the error {message}.",
        trigger=f"{called} fails with {message}",
        type=RECOVERY,
        origin=MINED,
        cause=f"The error came in {sightings.count_episodes(*topics)} episode(s), and was fixed in {fixes}.",
        topic=actions[0],
        stances=tuple((f"order of {sorted([first, actions[0]])}", first) for first in firsts),
        trouble=sightings.mean(topic, "fixed") if fixes else 1.0,
        is_tentative=is_told or (fixes == 1 and not (is_shared and sightings.count_traits(topic, "stated"))),
    )


def repeats_in(run: Run, calls: Sequence[Call]) -> Iterator[Sighting]:
    recent, first = list[Call](), dict[bool, Evidence]()
    for call in calls:
        same = (call.action, call.arguments, call.result, call.stretch)
        is_repeat = any((other.action, other.arguments, other.result, other.stretch) == same for other in recent)
        if is_repeat and call.result is not None and _REPEAT_WORDINGS[call.failed][0] not in run.delivered:
            error = error_of(call) if call.failed else None
            first.setdefault(call.failed, Evidence(run.id, call.step, error.quote if error else call.action))
        # A call that changes something may change what the others return.
        recent = [*recent[-FIX_WINDOW:], call] if call.failed or call.is_lookup else []
    return (Sighting((_REPEAT, str(failed)), evidence) for failed, evidence in first.items())


def repeat_findings(sightings: Sightings, topics: Sequence[Topic]) -> Iterator[MinedFinding]:
    for failed, (text, trigger, cause) in _REPEAT_WORDINGS.items():
        if (topic := (_REPEAT, str(failed))) in topics:
            finding = Finding(key_of(*topic), text, trigger, OPTIMIZATION, MINED, cause, confidence=CONFIDENCE)
            yield MinedFinding(finding, [topic])
