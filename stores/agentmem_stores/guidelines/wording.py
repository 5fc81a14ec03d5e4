"""Whether two pieces of advice say the same or the opposite, judged by their words alone."""

import re
from functools import lru_cache
from itertools import pairwise

_NEAR = 0.7  # the least share of stems that two wordings of one piece of advice have in common
SAME_SUBJECT = 0.6  # likewise, for advice that may be opposite
_WORD = re.compile(r"[\u3040-\u30ff\u3400-\u9fff]|\w+(?:'t)?")
_LITERAL = re.compile(r"\b\w*[\d_]\w*\b")
_QUOTED = re.compile(r'"[^"]*"')
_NEGATIONS = {
    *("not", "never", "no", "avoid", "without", "skip"),
    *("don't", "dont", "doesn't", "cannot", "can't", "shouldn't"),
}
_FILLERS = {
    *("a", "an", "the", "to", "of", "for", "in", "on", "at", "and", "or", "is", "are", "be", "it", "its", "that"),
    *("this", "you", "your", "always", "should", "must", "do", "make", "sure", "please", "any", "with", "when"),
    *("if", "by"),
}
_PIVOTS = {"before": 1, "then": 1, "prior": 1, "after": -1, "instead": 1, "rather": 1, "over": 1}
_ANTONYMS = {
    **{"disable": "enable", "exclude": "include", "false": "true", "off": "true", "descending": "ascending"},
    **{"decrease": "increase", "deny": "allow", "lowercase": "uppercase", "relative": "absolute", "last": "first"},
}


@lru_cache(maxsize=65_536)
def subject_stems(text: str) -> frozenset[str]:
    """Return the word stems that say what the advice is about, whichever side it takes."""
    return frozenset(_stems(_words(text)))


def jaccard(first: frozenset[str], second: frozenset[str]) -> float:
    """Return the Jaccard similarity of two sets of stems."""
    return len(first & second) / len(first | second) if first or second else 1.0


def is_near_duplicate(text: str, other: str) -> bool:
    """Return whether one text only adds a few words to the other. A swapped word may change the advice."""
    a, b = subject_stems(text), subject_stems(other)
    return (a <= b or b <= a) and jaccard(a, b) >= _NEAR and may_merge(text, other)


def may_merge(text: str, other: str) -> bool:
    """Veto any proposed merge of two texts that take opposite sides, or that differ in a number or an identifier."""
    return not takes_other_side(text, other) and _literals(text) == _literals(other)


def is_opposite(text: str, other: str) -> bool:
    return jaccard(subject_stems(text), subject_stems(other)) >= SAME_SUBJECT and takes_other_side(text, other)


def takes_other_side(text: str, other: str) -> bool:
    """Return whether the texts differ by an odd number of negations, antonyms and swaps of "A before B"."""
    # Quotations are dropped, because a "not" in a quoted error message does not negate the advice.
    a, b = (_words(_QUOTED.sub(" ", advice)) for advice in (text, other))
    (first_a, second_a), (first_b, second_b) = _halves(a), _halves(b)
    crossed = len(first_a & second_b) + len(second_a & first_b) > len(first_a & first_b) + len(second_a & second_b)
    return bool((_reversals(a) + _reversals(b) + (crossed and all((first_a, second_a, first_b, second_b)))) % 2)


def _words(text: str) -> list[str]:
    """Split a text into words. "A, not B" becomes "A instead B", because it states a preference and not a negation."""
    return _WORD.findall(re.sub(r", (?:and )?not\b", " instead", text.casefold().replace("\u2019", "'")))


def _stems(words: list[str]) -> set[str]:
    kept = (_ANTONYMS.get(w, w) for w in words if w not in _FILLERS and w not in _NEGATIONS and w not in _PIVOTS)
    return {re.sub(r"(.)\1$", r"\1", re.sub(r"(?<=\w{3})(ing|ed|es|e|s)$", "", word)) for word in kept}


def _reversals(words: list[str]) -> int:
    purposes = sum(pair == ("to", "avoid") for pair in pairwise(words))
    return sum(word in _NEGATIONS or word in _ANTONYMS for word in words) - purposes


def _halves(words: list[str]) -> tuple[set[str], set[str]]:
    """Return the stems of what to do first and second, without shared ones. Both are empty if no order is given."""
    pivot = next((i for i, word in enumerate(words) if word in _PIVOTS), None)
    if pivot is None:
        return set(), set()
    left, right = words[:pivot], words[pivot + 1 :]
    if not left:  # "Before shipping, pay" has both halves after the pivot
        left, right = right[len(right) // 2 :], right[: len(right) // 2]
    first, second = (_stems(half) for half in (left, right)[:: _PIVOTS[words[pivot]]])
    return first - second, second - first


def _literals(text: str) -> set[str]:
    return set(_LITERAL.findall(text.casefold()))
