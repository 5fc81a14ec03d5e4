"""Mining what users told their agent to do differently: a correction, a refusal, or a repeated instruction.

The advice is the user's own sentence. Only the user's turns are read, and never a tool's result, even one that claims
to quote the user: any tool could print the same.
"""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from agentmem_compilers.guidelines.intake.cleaning import WITHHELD, forbidden_advice
from agentmem_compilers.guidelines.mining.calls import Call
from agentmem_compilers.guidelines.tooling import choices_in, is_only_a_choice, programs_in
from agentmem_stores.guidelines.findings import MinedFinding
from agentmem_stores.guidelines.records import STRATEGY, USER_WORDS, Evidence, Finding, Run, key_of, one_line
from agentmem_stores.guidelines.sightings import Sighting, Sightings, Topic
from agentmem_stores.guidelines.wording import subject_stems
from agentmem_stores.privacy.redaction import PLACEHOLDER
from agentmem_stores.sources.trajectories.episode import CALL, SAY, USER, EpisodeStep

CORRECTION = "correction"
TROUBLE = 4.0
"""A correction is taken to cost as much as this many wasted calls, because a person had to step in."""

_MAX_TURN = 1000  # characters; a longer turn is taken to be a task, and not a correction
_MAX_SENTENCE = 240
_FEWEST_WORDS = 2
_TOOL_OUTPUT = re.compile(
    r"(?i)\W*(?:observation|output|result|response|tool|function|error|exit code)\b[^\n]{0,30}[:\n]"
)
_INLINE_CODE = r"(?<!`)(?P<ticks>``?)(?!`)[^\n]+?(?<!`)(?P=ticks)(?!`)"
_TAG = r"[\w-]+(?=[\s>])"
# A tag that is never closed opens pasted text only at the start of a line. Elsewhere it is code, as in Result<T, E>.
_PASTED = re.compile(
    rf"(?ms)(?P<code>{_INLINE_CODE})|```.*?(?:```|\Z)|<(?P<tag>{_TAG})[^>]*>.*?</(?P=tag)>"
    rf"|^[ \t]*(?!{PLACEHOLDER})<(?P<open>{_TAG})[^>]*>.*?(?:</(?P=open)>|\Z)|^\s*>[^\n]*"
)
_GAP = "\ufffc"
_AWAITS_RESULT = re.compile(r"(?im)^action(?: input)?:|```\s*\Z|</(?:tool_call|function\w*|code|execute\w*)>\s*\Z")
_SENTENCE = re.compile(rf"(?=\S)(?:{_INLINE_CODE}|[^\n])+?(?:(?<=[.!?])(?<!\s\.)(?=\s)|(?=\n)|\Z)")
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
    Unless `is_certain` is true, the sentence may be meant for this task alone, and waits until it is repeated.
    """

    step: int
    quote: str
    rule: str
    call: Call | None
    is_certain: bool

    @property
    def topic(self) -> Topic:
        if is_only_a_choice(self.rule):  # "we use pnpm" and "pnpm, not npm" share a topic
            return CORRECTION, *(choice for _, choice in choices_in(self.rule))
        return CORRECTION, " ".join(re.findall(r"\w+", self.rule.casefold()))


def corrections(run: Run, calls: Sequence[Call]) -> Iterator[Correction]:
    steps, is_stopped, seen, last_call = run.episode.steps, False, set[Topic](), None
    by_step, printed = {call.step: call for call in calls}, list[str]()
    for number, (before, step) in enumerate(zip([EpisodeStep(USER), *steps], steps, strict=False), 1):
        last_call = by_step.get(number, last_call)
        if step.result:
            printed.append(one_line(step.result).casefold())
        if step.kind != USER:
            is_stopped = step.kind == WITHHELD and "refusal" in step.text
        elif step.text.startswith("[Request interrupted by user"):
            is_stopped = True
        elif is_typed_by_user(step, before):
            for quote, rule, is_certain in _rules(step.text, is_stopped):
                correction = Correction(number, quote, rule, last_call, is_certain)
                is_echo = any(rule.rstrip(".").casefold() in result for result in printed)
                if not is_echo and rule.rstrip(".") not in run.delivered:
                    is_repeat = correction.topic in seen or rule.rstrip(".").casefold() in run.episode.task.casefold()
                    yield Correction(number, quote, rule, last_call, is_certain or is_repeat)
                seen.add(correction.topic)


def corrections_in(run: Run, calls: Sequence[Call]) -> Iterator[Sighting]:
    by_topic: dict[Topic, list[Correction]] = {}
    for correction in corrections(run, calls):
        by_topic.setdefault(correction.topic, []).append(correction)
    for topic, (first, *later) in by_topic.items():
        traits = [("rule", first.rule)]
        if any(correction.is_certain for correction in (first, *later)):
            traits.append(("certain", ""))
        if first.call:
            traits.append(("action", first.call.action))
        yield Sighting(topic, Evidence(run.id, first.step, first.quote), traits)


def correction_findings(sightings: Sightings, topics: Sequence[Topic]) -> Iterator[MinedFinding]:
    for topic in (topic for topic in topics if topic[0] == CORRECTION):
        (rule,), actions = (sightings.commonest(topic, kind, limit=1) for kind in ("rule", "action"))
        is_confirmed = sightings.count_traits(topic, "certain") or sightings.count_tasks(topic, limit=2) > 1
        finding = in_users_words(topic, rule, "".join(actions))
        yield MinedFinding(replace(finding, is_tentative=not is_confirmed), [topic])


def in_users_words(topic: Topic, rule: str, action: str) -> Finding:
    cause = f"A user said so after `{action}`." if action else "A user said so."
    key, stances = key_of(*topic), choices_in(rule)
    return Finding(key, rule, "", STRATEGY, USER_WORDS, cause, action, stances=stances, trouble=TROUBLE, moment=key)


def is_typed_by_user(turn: EpisodeStep, before: EpisodeStep) -> bool:
    """The role alone is not enough, because many harnesses pass a tool's output to the model as a user's turn."""
    is_awaited = (before.kind == CALL and before.result is None) or (
        before.kind == SAY and _AWAITS_RESULT.search(before.text)
    )
    return not is_awaited and not _TOOL_OUTPUT.match(turn.text)


def _without_pasted(match: re.Match[str]) -> str:
    """Keep inline code. Pasted text leaves a line break between sentences, and a mark inside one."""
    if match["code"]:
        return match[0]
    before, after = match.string[: match.start()].rstrip(" \t"), match.string[match.end() : match.end() + 2]
    goes_on = after.startswith(" ") and after.islower()
    return "\n" if (not before or before[-1] in ".!?\n>") and not goes_on else _GAP


def _rules(turn: str, is_stopped: bool) -> Iterator[tuple[str, str, bool]]:
    """Yield (sentence as typed, sentence as a rule, whether it surely is one) for each instruction in a user's turn."""
    typed = _PASTED.sub(_without_pasted, turn).strip()
    is_objection = is_stopped or bool(re.match(f"(?i){_OBJECTION}", typed))
    if len(typed) > _MAX_TURN:
        return
    for sentence in (match[0] for match in _SENTENCE.finditer(typed)):
        if _GAP in sentence or sentence.rstrip().endswith(":"):  # a part of it was pasted, and is not here
            continue
        plain = one_line(sentence).replace("\u2019", "'")
        rule = _LEAD_IN.sub("", plain)
        is_standing, is_command = _STANDING_RULE.search(rule), _IMPERATIVE.match(rule)
        if not (is_standing or is_command) or len(rule) > _MAX_SENTENCE or len(subject_stems(rule)) < _FEWEST_WORDS:
            continue
        if _TASK_SPECIFIC.search(rule) or (forbidden_advice(rule) and not _FORBIDS.match(rule)):
            continue
        is_general = _GENERAL.search(rule) or programs_in(rule)
        is_certain = is_standing or _MADE_A_RULE.search(plain.removesuffix(rule)) or (is_objection and is_general)
        if is_certain or is_general:
            # A program's name keeps its case, and a command that ends in a dot gets no second one.
            first = rule[0] if programs_in(rule.split()[0]) else rule[0].upper()
            full_stop = "" if rule.endswith(".") else "."
            yield sentence.strip(), first + rule[1:].rstrip("!") + full_stop, bool(is_certain)
