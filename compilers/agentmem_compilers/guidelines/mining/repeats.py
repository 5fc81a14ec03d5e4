"""Calls that were made again with nothing changed, and got the same result."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

from agentmem_compilers.guidelines.mining.calls import Call, complaint_of
from agentmem_compilers.guidelines.mining.errors import FIX_WINDOW
from agentmem_compilers.guidelines.mining.trials import CONFIDENCE
from agentmem_stores.guidelines.records import MINED, OPTIMIZATION, Evidence, Finding, Run, key_of

_WORDINGS = {  # by whether the call failed: text, trigger, cause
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


class RepeatMiner:
    def __init__(self) -> None:
        self._evidence: defaultdict[bool, dict[str, Evidence]] = defaultdict(dict)

    def add(self, run: Run, calls: Sequence[Call]) -> None:
        recent: list[Call] = []
        for call in calls:
            same = (call.action, call.arguments, call.result, call.stretch)
            is_repeat = any((own.action, own.arguments, own.result, own.stretch) == same for own in recent)
            if is_repeat and call.result is not None and _WORDINGS[call.failed][0] not in run.delivered:
                complaint = complaint_of(call) if call.failed else None
                evidence = Evidence(run.id, call.step, complaint.quote if complaint else call.action)
                self._evidence[call.failed].setdefault(run.id, evidence)
            # A call that changes something may change what the others return.
            recent = [*recent[-FIX_WINDOW:], call] if call.failed or call.is_lookup else []

    def findings(self) -> Iterator[Finding]:
        for failed, evidence in self._evidence.items():
            text, trigger, cause = _WORDINGS[failed]
            key = key_of("repeat", str(failed))
            yield Finding(key, text, trigger, OPTIMIZATION, MINED, cause, "", tuple(evidence.values()), (), CONFIDENCE)
