"""Mining what users told their agent to do differently: a correction, a refusal, or a repeated instruction.

The advice is the user's own sentence. Only the user's turns are read, and never a tool's result, even one that claims
to quote the user: any tool could print the same.
"""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from agentmem_compilers.guidelines.intake.cleaning import WITHHELD, forbidden_advice
from agentmem_compilers.guidelines.mining.calls import Call
from agentmem_compilers.guidelines.mining.turns import GAP, INLINE_CODE, INTERRUPTED, is_typed_by_user, without_pasted
from agentmem_compilers.guidelines.tooling import choices_in, is_only_a_choice, programs_in
from agentmem_stores.guidelines.findings import MinedFinding
from agentmem_stores.guidelines.records import STRATEGY, USER_WORDS, Evidence, Finding, Run, key_of, one_line
from agentmem_stores.guidelines.sightings import Sighting, Sightings, Topic
from agentmem_stores.guidelines.wording import subject_stems
from agentmem_stores.privacy.redaction import PLACEHOLDER
from agentmem_stores.sources.trajectories.episode import USER, EpisodeStep

CORRECTION = "correction"
FEWEST_WORDS = 2  # that carry meaning, in anything that could be a rule
TROUBLE = 4.0
"""A correction is taken to cost as much as this many wasted calls, because a person had to step in."""

_DOUBTFUL = 0.6  # the confidence in an instruction that may be for one task
_MAX_TURN = 1000  # characters; a longer turn is taken to be a task, and not a correction
_MAX_SENTENCE = 240
_SENTENCE = re.compile(rf"(?=\S)(?:{INLINE_CODE}|[^\n])+?(?:(?<=[.!?])(?<!\s\.)(?=\s)|(?=\n)|\Z)")
_OBJECTION = (
    r"(?:no+|nope|wrong|stop|wait|not that|that's (?:wrong|not right)|again|actually)\s*(?:[,.!:;\u2013\u2014-]+|$)"
)
_LEAD_IN = re.compile(
    rf"(?i)^(?:(?:{_OBJECTION}|(?:i(?:'ve| have| already)* (?:told you|said)|from now on|remember)(?: that| to)?\b[,:]?"
    r"|(?:ok(?:ay)?|please|also|and|but|hey|ugh|thanks)\b[,.!:]?)\s*)+"
)
_VERBS = "use|run|add|keep|put|write|call|pass|set|check|make sure|update|format|prefer|avoid|leave|name|commit|ask"
_IMPERATIVE = re.compile(rf"(?i)^(?:(?:you (?:should|must|need to|have to) )?(?:{_VERBS}|don't|do not|stop \w+ing))\b")
_STANDING_RULE = re.compile(
    r"(?i)^(?:you (?:should |must )?)?(?:always|never)\b|^we (?:always|never|only|use|prefer|(?:don't|do not) use)\b"
    r"|\b(?:this|our) (?:repo(?:sitory)?|project|codebase|team)\b|^(?!i\b).*\b(?:always|never)\b.*\bhere\b"
    r"|^(?:for|when|before|after)\b[^,]+, (?:we )?(?:always|never)\b"
)
_MADE_A_RULE = re.compile(r"(?i)from now on|i(?:'ve| have| already)* (?:told you|said)|\bremember\b|\bagain\b")
_GENERAL = re.compile(r"(?i)\b(?:before|after|when(?:ever)?|first|every|each|instead|rather than|not|don't|stop)\b|`")
_TASK_SPECIFIC = re.compile(
    rf"(?i)\b(?:i|i'm|i'd|i'll|my|me|mine|for now|this time|yet|anymore|never mind|worry|bother)\b|\d{{3}}|\?$|https?:"
    rf"|{PLACEHOLDER}|\b(?:do|use|change|touch|run|keep|leave) (?:it|that|this|those|them|these)(?: one)?\b(?! repo)"
)
_FORBIDS = re.compile(r"(?i)^(?:we )?(?:never|don't|do not|stop)\b[^,;]*$")


@dataclass(frozen=True)
class Correction:
    """A sentence in which the user told the agent how to work.

    `quote` is verbatim, and `rule` is the same without a lead-in such as "no,". `call` is what the agent had just done.
    Its wording only ranks it, by whether it `sounds_lasting`. It waits for review until it is said again.
    """

    step: int
    quote: str
    rule: str
    call: Call | None
    sounds_lasting: bool
    is_repeat: bool = False

    @property
    def topic(self) -> Topic:
        if is_only_a_choice(self.rule):  # "we use pnpm" and "pnpm, not npm" share a topic
            return CORRECTION, *(choice for _, choice in choices_in(self.rule))
        return CORRECTION, " ".join(re.findall(r"\w+", self.rule.casefold()))

    def finding(self, run: Run) -> Finding:
        finding = in_users_words(self.topic, self.rule, self.call.action if self.call else "")
        finding = replace(finding, evidence=(Evidence(run.id, self.step, self.quote),))
        return _ranked(finding, is_confirmed=self.is_repeat, sounds_lasting=self.sounds_lasting)


def _corrections(run: Run, calls: Sequence[Call]) -> Iterator[Correction]:
    steps, is_stopped, seen, last_call = run.episode.steps, False, set[Topic](), None
    by_step, printed = {call.step: call for call in calls}, list[str]()
    for number, (before, step) in enumerate(zip([EpisodeStep(USER), *steps], steps, strict=False), 1):
        last_call = by_step.get(number, last_call)
        if step.result:
            printed.append(one_line(step.result).casefold())
        if step.kind != USER:
            is_stopped = step.kind == WITHHELD and "refusal" in step.text
        elif step.text.startswith(INTERRUPTED):
            is_stopped = True
        elif is_typed_by_user(step, before):
            for quote, rule, sounds_lasting in _rules(step.text, is_stopped):
                correction = Correction(number, quote, rule, last_call, sounds_lasting)
                is_echo = any(rule.rstrip(".").casefold() in result for result in printed)
                if not is_echo and rule.rstrip(".") not in run.delivered:
                    is_repeat = correction.topic in seen or rule.rstrip(".").casefold() in run.episode.task.casefold()
                    yield replace(correction, is_repeat=is_repeat)
                seen.add(correction.topic)


def distinct_corrections(run: Run, calls: Sequence[Call]) -> list[Correction]:
    """Return the first correction on each topic, with what the later ones add to it."""
    by_topic: dict[Topic, Correction] = {}
    for correction in _corrections(run, calls):
        first = by_topic.setdefault(correction.topic, correction)
        by_topic[correction.topic] = replace(first, is_repeat=correction.is_repeat)
    return [*by_topic.values()]


def corrections_in(run: Run, calls: Sequence[Call]) -> Iterator[Sighting]:
    for correction in distinct_corrections(run, calls):
        traits = [("rule", correction.rule)]
        if correction.is_repeat:
            traits.append(("repeated", ""))
        if correction.sounds_lasting:
            traits.append(("lasting", ""))
        if correction.call:
            traits.append(("action", correction.call.action))
        yield Sighting(correction.topic, Evidence(run.id, correction.step, correction.quote), traits)


def correction_findings(sightings: Sightings, topics: Sequence[Topic]) -> Iterator[MinedFinding]:
    for topic in (topic for topic in topics if topic[0] == CORRECTION):
        (rule,), actions = (sightings.commonest(topic, kind, limit=1) for kind in ("rule", "action"))
        is_confirmed = sightings.count_traits(topic, "repeated") > 0 or sightings.count_tasks(topic, limit=2) > 1
        sounds_lasting = sightings.count_traits(topic, "lasting") > 0
        finding = in_users_words(topic, rule, "".join(actions))
        yield MinedFinding(_ranked(finding, is_confirmed=is_confirmed, sounds_lasting=sounds_lasting), [topic])


def _ranked(finding: Finding, *, is_confirmed: bool, sounds_lasting: bool) -> Finding:
    confidence = 1.0 if is_confirmed or sounds_lasting else _DOUBTFUL
    return replace(finding, confidence=confidence, is_tentative=not is_confirmed)


def in_users_words(topic: Topic, rule: str, action: str = "") -> Finding:
    cause = f"A user said so after `{action}`." if action else "A user said so."
    key, stances = key_of(*topic), choices_in(rule)
    return Finding(key, rule, "", STRATEGY, USER_WORDS, cause, action, stances=stances, trouble=TROUBLE, moment=key)


def _rules(turn: str, is_stopped: bool) -> Iterator[tuple[str, str, bool]]:
    """Yield (sentence as typed, sentence as a rule, whether it sounds lasting) for each instruction in a turn."""
    typed = without_pasted(turn)
    is_objection = is_stopped or bool(re.match(f"(?i){_OBJECTION}", typed))
    if len(typed) > _MAX_TURN:
        return
    for sentence in (match[0] for match in _SENTENCE.finditer(typed)):
        if GAP in sentence or sentence.rstrip().endswith(":"):  # a part of it was pasted, and is not here
            continue
        plain = one_line(sentence).replace("\u2019", "'")
        rule = _LEAD_IN.sub("", plain)
        is_standing, is_command = _STANDING_RULE.search(rule), _IMPERATIVE.match(rule)
        if not (is_standing or is_command) or len(rule) > _MAX_SENTENCE or len(subject_stems(rule)) < FEWEST_WORDS:
            continue
        if _TASK_SPECIFIC.search(rule) or (forbidden_advice(rule) and not _FORBIDS.match(rule)):
            continue
        is_general = _GENERAL.search(rule) or programs_in(rule)
        sounds_lasting = is_standing or _MADE_A_RULE.search(plain.removesuffix(rule)) or (is_objection and is_general)
        if sounds_lasting or is_general:
            # A program's name keeps its case, and a command that ends in a dot gets no second one.
            first = rule[0] if programs_in(rule.split()[0]) else rule[0].upper()
            full_stop = "" if rule.endswith(".") else "."
            yield sentence.strip(), first + rule[1:].rstrip("!") + full_stop, bool(sounds_lasting)
