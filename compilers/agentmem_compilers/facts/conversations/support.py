"""Checking that a turn supports a fact that a model wrote from it. In doubt the fact is dropped, as the turn stays."""

import re

from agentmem_compilers.facts import lexicon as english

_SHARED_WORDS, _STEM, _FEWEST_WORDS, _MOST_WORDS = 0.75, 4, 3, 45
_CLAUSE = re.compile(r"[.!?;:,](?:\s|$)|\n| (?:and|but|so|because|though|although|since|while) ")
_SUPPOSING = re.compile(r"(?i)^\W*(?:should|could|would|what if|if|maybe|perhaps|suppose|imagine|do|am)\b")
_NEEDS_CONTEXT = re.compile(r"(?i)(?:he|she|it|they|this|that|these|those|his|her|their|you|your)\b")
_REQUEST = re.compile(
    r"(?i)^I(?: am|['\u2019]m| was)? (?:wonder|ask|curious|not sure|unsure"
    r"|(?:want|would like|need)(?: to (?:know|ensure|make sure|understand)| help| advice| you))"
)
_PRONOUNS = {"my", "we", "our", "m", "ve", "ll", "d", "re"}


def objection(fact: str, turn: str) -> str | None:
    """Return the reason why the fact must be dropped, or None if the turn supports it."""
    if not _FEWEST_WORDS <= len(fact.split()) <= _MOST_WORDS and fact.isascii():
        return "it is not one short sentence"
    if "?" in fact or _REQUEST.match(fact):
        return "it is a request, not a fact"
    if _NEEDS_CONTEXT.match(fact):
        return "it does not stand alone"
    if english.names(fact, first=False) - set(english.content(turn)) - set(english.tokens(turn.casefold())):
        return "it has a name or a number that the turn lacks"
    stems = _stems(fact)
    if not stems or len(stems & _stems(turn)) < _SHARED_WORDS * len(stems):
        return "the turn does not say it"
    clause = max(_CLAUSE.split(turn), key=lambda clause: len(stems & _stems(clause)))
    if _is_denial(clause) != _is_denial(fact) and (_is_denial(clause) or not _is_denial(turn)):
        return "the turn says the opposite"
    if _SUPPOSING.match(clause):
        return "the turn only supposes it"
    return None


def _stems(text: str) -> set[str]:
    return {word[:_STEM].casefold() for word in english.content(text) if word not in _PRONOUNS}


def _is_denial(text: str) -> bool:
    return bool(english.NEGATION.search(text.casefold()))
