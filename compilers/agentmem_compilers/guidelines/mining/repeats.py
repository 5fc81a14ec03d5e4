"""Mining calls that were repeated with nothing changed, and got the same result."""

from collections.abc import Iterator, Sequence

from agentmem_compilers.guidelines.mining.calls import Call, error_of
from agentmem_compilers.guidelines.mining.cures import FIX_WINDOW
from agentmem_compilers.guidelines.mining.trials import CONFIDENCE
from agentmem_stores.guidelines.mined import MinedFinding
from agentmem_stores.guidelines.records import MINED, OPTIMIZATION, Evidence, Finding, Run, key_of
from agentmem_stores.guidelines.sightings import Sighting, Sightings, Topic

_REPEAT = "repeat"
_WORDINGS = {  # (text, trigger, cause), by whether the call failed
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


def repeats_in(run: Run, calls: Sequence[Call]) -> Iterator[Sighting]:
    recent, first = list[Call](), dict[bool, Evidence]()
    for call in calls:
        same = (call.action, call.arguments, call.result, call.stretch)
        is_repeat = any((other.action, other.arguments, other.result, other.stretch) == same for other in recent)
        if is_repeat and call.result is not None and _WORDINGS[call.failed][0] not in run.delivered:
            error = error_of(call) if call.failed else None
            first.setdefault(call.failed, Evidence(run.id, call.step, error.quote if error else call.action))
        # A call that changes something may change what the others return.
        recent = [*recent[-FIX_WINDOW:], call] if call.failed or call.is_lookup else []
    return (Sighting((_REPEAT, str(failed)), evidence) for failed, evidence in first.items())


def repeat_findings(sightings: Sightings, topics: Sequence[Topic]) -> Iterator[MinedFinding]:
    for failed, (text, trigger, cause) in _WORDINGS.items():
        if (topic := (_REPEAT, str(failed))) in topics:
            finding = Finding(key_of(*topic), text, trigger, OPTIMIZATION, MINED, cause, confidence=CONFIDENCE)
            yield MinedFinding(finding, [topic])
