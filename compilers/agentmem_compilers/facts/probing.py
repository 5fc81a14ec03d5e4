"""Asking the answering model what it knows."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean

from agentmem_compilers.facts import lexicon as english
from agentmem_compilers.facts.wordings import GenerateTexts, routing_wordings
from agentmem_compilers.metrics import contains_answer
from agentmem_compilers.models.request import Request, with_context
from agentmem_stores.facts.records import Probe
from agentmem_stores.sources.kinds import Fact
from agentmem_stores.sources.messages import Message

_REFUSAL = re.compile(r"\b(?:sorry|not sure|unable|cannot|can't|don't (?:know|have)|no information)\b", re.IGNORECASE)


@dataclass(frozen=True)
class ProbeResult:
    """How the model did on a fact: it `missed` some of the `asked` wordings without help.

    `stale` means that it keeps giving one other answer, and `is_solved` that it is right with the fact in the prompt,
    if that was tried.
    `question_need` is the share that it missed of the questions alone. A small model often fails the sentence with a
    gap though it knows the fact, so that share says better how it will do in a new wording.
    """

    asked: int
    missed: int
    stale: bool
    is_solved: bool | None
    question_need: float

    @property
    def need(self) -> float:
        return self.missed / self.asked


def asking(question: str, context: str = "") -> Request:
    turns = (Message("user", question),)
    return Request(with_context(turns, context) if context else turns)


def misses(
    wordings: Mapping[int, Sequence[str]], probes: Mapping[int, Probe], generate: GenerateTexts
) -> dict[int, dict[str, str]]:
    """Ask every wording without help. Return, by key, each wording that the model got wrong and its reply."""
    asked = [(key, wording) for key, texts in wordings.items() for wording in texts]
    missed: dict[int, dict[str, str]] = {key: {} for key in wordings}
    for (key, wording), reply in zip(asked, generate([asking(wording) for _, wording in asked]), strict=True):
        if not contains_answer(reply, probes[key].answers):
            missed[key][wording] = reply
    return missed


def examine(facts: Mapping[int, Fact], probes: Mapping[int, Probe], generate: GenerateTexts) -> dict[int, ProbeResult]:
    """Probe the facts. Each wording is asked without help, and the first that fails again with the fact given."""
    wordings = {key: routing_wordings(probe) for key, probe in probes.items()}
    missed = misses(wordings, probes, generate)
    lacking = [key for key, wrong in missed.items() if wrong]
    helped = generate([asking(next(iter(missed[key])), facts[key].text) for key in lacking])
    unsolved = {
        key for key, reply in zip(lacking, helped, strict=True) if not contains_answer(reply, probes[key].answers)
    }
    results = {}
    for key, wrong in missed.items():
        question_need = fmean(wording in wrong for wording in wordings[key] if wording in probes[key].questions)
        stale = _holds_another_answer(wrong, facts[key])
        results[key] = ProbeResult(len(wordings[key]), len(wrong), stale, key not in unsolved, question_need)
    return results


def examine_briefly(probes: Mapping[int, Probe], generate: GenerateTexts) -> dict[int, ProbeResult]:
    """Ask only each fact's first question, without help."""
    missed = misses({key: probe.questions[:1] for key, probe in probes.items()}, probes, generate)
    return {key: ProbeResult(1, len(wrong), False, None, len(wrong)) for key, wrong in missed.items()}


def _holds_another_answer(missed: Mapping[str, str], fact: Fact) -> bool:
    """Small models seldom refuse, so only the same wrong name in two wordings tells a belief from a guess."""
    if len(missed) < 2 or any(map(_REFUSAL.search, missed.values())):
        return False
    given = set(english.content(" ".join([fact.text, *missed])))
    offered = [english.names(re.split(r"(?<=\w\w)\. |\n", reply)[0]) - given for reply in missed.values()]
    return bool(set.intersection(*offered))
