"""Checking a model's rule against the excerpt that it saw, and making a finding of it."""

import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

from agentmem_compilers.guidelines.asking.extraction import checked_advice
from agentmem_compilers.guidelines.mining.corrections import in_users_words
from agentmem_compilers.guidelines.mining.moments import (
    CURED,
    SAID,
    WRONG_VALUE,
    Moment,
)
from agentmem_compilers.guidelines.tooling import choices_in, programs_in
from agentmem_stores.guidelines.records import MODEL, RECOVERY, STRATEGY, Finding, Run, key_of
from agentmem_stores.guidelines.wording import is_opposite, subject_stems

_CODE = re.compile(r"`([^`]+)`|(?<![\w`-])(--?[a-zA-Z][\w-]*|\w+(?:[_./]\w{2,})+)")
_CAUSE = re.compile(r"(?i)\b(?:because|since|due to|caused by|as (?:it|they|this|the)|so that|to (?:avoid|prevent))\b")
_ARGUMENTS_OF_A_CALL = re.compile(r"`(\w+)\([^`]*\)`")
_CHECKS = re.compile(r"(?i)\b(?:ensure|make sure|check|verify|confirm)\b")
_NUMBERED = re.compile(r"\w*\d\w*")
_ABOUT_ERRORS = subject_stems("error errors failure fail issue problem again such similar future call being")
_GROUNDED_SHARE = 0.5  # the share of a cause's stems that the excerpt must have, and of a cure's that the rule must
_ENOUGH_STEMS = 3  # a rule with this many stems of a long cure names it


def finding_of(proposal: Any, moment: Moment, runs: Sequence[Run]) -> Finding:
    """Turn a model's rule into a finding, or raise ValueError with the reason to drop it."""
    kind = RECOVERY if moment.kind in (CURED, WRONG_VALUE) else STRATEGY
    text = checked_advice(proposal | {"trigger": "", "type": kind} if isinstance(proposal, dict) else None, runs)[0]
    text = _ARGUMENTS_OF_A_CALL.sub(r"`\1`", text) if moment.files else text
    _require_grounded(text, moment)
    for file in moment.files:
        text = text.replace(file, "FILE")
    needs_no_trigger = moment.users_words or moment.action.casefold() in text.casefold()
    trigger = "" if needs_no_trigger else f"you call `{moment.action}`"
    return Finding(
        key_of(text, trigger),
        text,
        trigger,
        kind,
        MODEL,
        cause=moment.change,
        topic=moment.action,
        evidence=(moment.evidence,),
        stances=choices_in(text) if moment.users_words else (),
        confidence=moment.confidence,
        trouble=moment.trouble,
        moment=key_of(*moment.topic),
        is_tentative=moment.is_tentative or kind == RECOVERY,
        always_waits=moment.always_waits,
    )


def unworded_turn(moment: Moment, runs: Sequence[Run]) -> Iterator[Finding]:
    """A turn whose rule was dropped is still shown for review, unless its own words may not be kept."""
    with suppress(ValueError):
        checked_advice({"text": moment.users_words, "type": STRATEGY}, runs)
        finding = replace(in_users_words(moment.topic, moment.users_words), cause=moment.change, always_waits=True)
        yield replace(finding, evidence=(moment.evidence,), confidence=moment.confidence, is_tentative=True)


def _require_grounded(rule: str, moment: Moment) -> None:
    excerpt, known = moment.excerpt.casefold(), _stems(moment.excerpt)
    code = [span or word for span, word in _CODE.findall(rule)]
    words = (word for part in code for word in re.findall(r"-*\w[\w.-]*\w|-\w", part.casefold()))
    if any(word not in excerpt for word in words) or programs_in(rule) - programs_in(f"`{moment.action}` {excerpt}"):
        raise ValueError("it names a command that its evidence lacks")
    for cause in _CAUSE.split(rule)[1:]:
        if len((claimed := _stems(cause) - _ABOUT_ERRORS) & known) < _GROUNDED_SHARE * len(claimed):
            raise ValueError("it names a cause that its evidence lacks")
    if set(_NUMBERED.findall(rule)) - set(_NUMBERED.findall(f"{moment.action} {moment.change}")):
        raise ValueError("it names an id or an amount of one task")
    if moment.kind == SAID:
        _require_said(rule, moment.users_words)
        return
    is_a_check = moment.kind == WRONG_VALUE and _CHECKS.search(rule)  # it may name just the argument to check
    cures = map(_stems, [*moment.cures, *(re.findall("`(.*?)`", moment.change) if is_a_check else ())])
    if not any(_names(rule, cure) for cure in cures):
        raise ValueError("it does not name the cure")


def _require_said(rule: str, words: str) -> None:
    """A turn says much besides its rule, so here it is the rule that the turn must cover."""
    if not _names(words, _stems(rule)):
        raise ValueError("it is not what the user said")
    if is_opposite(rule, words) or not set(choices_in(words)) <= set(choices_in(rule)):
        raise ValueError("it changes what the user said")


def _names(text: str, stems: frozenset[str]) -> bool:
    return len(stems & _stems(text)) >= min(_GROUNDED_SHARE * len(stems), _ENOUGH_STEMS)


def _stems(text: str) -> frozenset[str]:
    return subject_stems(text.replace("_", " "))
