"""Asking the answering model what it knows."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from agentmem_compilers.lifecycle import lexicon as english
from agentmem_compilers.lifecycle.wordings import GenerateTexts, routing_wordings
from agentmem_compilers.metrics import contains_answer
from agentmem_compilers.models.memory import Request, with_context
from agentmem_stores.facts.records import Probe
from agentmem_stores.sources.kinds import Fact
from agentmem_stores.sources.messages import Message

_REFUSAL = re.compile(r"\b(?:sorry|not sure|unable|cannot|can't|don't (?:know|have)|no information)\b", re.IGNORECASE)


@dataclass(frozen=True)
class ProbeResult:
    """Of `asked` wordings, the model missed some alone. It is `stale` if it holds to one other answer."""

    asked: int
    missed: int
    stale: bool
    is_solved: bool

    @property
    def need(self) -> float:
        return self.missed / self.asked


def asking(question: str, context: str = "") -> Request:
    turns = (Message("user", question),)
    return Request(with_context(turns, context) if context else turns)


def misses(
    wordings: Mapping[int, Sequence[str]], probes: Mapping[int, Probe], generate: GenerateTexts
) -> dict[int, dict[str, str]]:
    """By key, each wording that the model gets wrong with no help, and its reply."""
    asked = [(key, wording) for key, own in wordings.items() for wording in own]
    missed: dict[int, dict[str, str]] = {key: {} for key in wordings}
    for (key, wording), reply in zip(asked, generate([asking(wording) for _, wording in asked]), strict=True):
        if not contains_answer(reply, probes[key].answers):
            missed[key][wording] = reply
    return missed


def examine(facts: Mapping[int, Fact], probes: Mapping[int, Probe], generate: GenerateTexts) -> dict[int, ProbeResult]:
    """Each wording is asked alone; the first that fails, again with the fact in the prompt."""
    wordings = {key: routing_wordings(probe) for key, probe in probes.items()}
    missed = misses(wordings, probes, generate)
    lacking = [key for key, own in missed.items() if own]
    helped = generate([asking(next(iter(missed[key])), facts[key].text) for key in lacking])
    unsolved = {key for key, own in zip(lacking, helped, strict=True) if not contains_answer(own, probes[key].answers)}
    return {
        key: ProbeResult(len(wordings[key]), len(own), _holds_another_answer(own, facts[key]), key not in unsolved)
        for key, own in missed.items()
    }


def _holds_another_answer(missed: Mapping[str, str], fact: Fact) -> bool:
    """Small models seldom refuse, so only the same wrong name in two wordings tells a belief from a guess."""
    if len(missed) < 2 or any(map(_REFUSAL.search, missed.values())):
        return False
    given = set(english.content(" ".join([fact.text, *missed])))
    offered = [english.names(re.split(r"(?<=\w\w)\. |\n", reply)[0]) - given for reply in missed.values()]
    return bool(set.intersection(*offered))
