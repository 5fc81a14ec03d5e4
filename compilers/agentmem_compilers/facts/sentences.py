"""Splitting an English sentence into what it is about and the value that it gives."""

import re
from dataclasses import dataclass

from agentmem_compilers.facts import lexicon as english
from agentmem_stores.sources.dates import MONTHS

_ANSWERED = re.compile(r"(?P<question>[^?]+\?)\s+(?P<answer>[^?]+)")
_FROM_TO = re.compile(r" from \S+(?: \S+){0,3}?(?= to )")
_ROLE = re.compile(r"(?:is|has become|became)(?: now)? (?:the .+ (?:of|at|for) .+|.+['\u2019]s \w[\w ]*)")
_DAY_OR_MONTH = re.compile(rf"{'|'.join(MONTHS)}|(?:Mon|Tues|Wednes|Thurs|Fri|Satur|Sun)days?")
_VERBS = {"lives", "live", "resides", "works", "work", "costs", "cost", "reports", "belongs", "plays", "opens"}
_VERBS |= {"closes", "starts", "begins", "expires", "moved", "relocated", "died", "passed", "became", "speaks", "used"}


@dataclass(frozen=True)
class Statement:
    """A parsed sentence. It is a guess, so it may link facts and pick a probe's answer, but never end a fact."""

    about: str
    value: str

    @property
    def has_number(self) -> bool:
        return "@" not in self.value and any(map(str.isdigit, self.value))


def answered(text: str) -> tuple[str, str] | None:
    """Split a fact that is written as a question and its answer. Return None for any other fact."""
    match = _ANSWERED.fullmatch(text.strip())
    return (match["question"], match["answer"].removesuffix(".")) if match else None


def parse(text: str) -> Statement | None:
    """Parse a sentence. Return None for a negation, a question, or a sentence in which no verb or value is found."""
    if english.NEGATION.search(text) or "?" in text:
        return None
    words = _FROM_TO.sub("", text).rstrip(".! \n").split()
    while words and words[-1] in english.CHANGE:
        words.pop()
    if (verb := _verb(words)) is None or verb + 1 == len(words):
        return None
    head, rest = " ".join(words[:verb]), " ".join(words[verb:])
    if _ROLE.fullmatch(rest) and all(map(english.is_name, words[:verb])) and words[0] != "The" and "'s" not in head:
        return Statement(rest, head)  # as in "Paris is the capital of France"
    start = next((at for at in range(verb + 1, len(words)) if _starts_value(words[at])), None)
    if start is None:
        links = english.PREPOSITIONS | english.ARTICLES | english.CHANGE
        start = next((at for at in range(verb + 1, len(words)) if words[at] not in links), len(words) - 1)
        if words[start].endswith("ed") and start + 2 < len(words) and words[start + 1] in links:  # "is employed as"
            start = next(at for at in range(start + 1, len(words)) if words[at] not in links or at + 1 == len(words))
    end = len(words)
    if _is_proper_name(words[start]):
        end = max(at + 1 for at in range(start, end) if english.is_name(words[at]))
    return Statement(" ".join(words[:start] + words[end:]), " ".join(words[start:end]))


def _verb(words: list[str]) -> int | None:
    """Return the position of the first known verb, or else of the first later word that looks like a verb."""
    known = (at for at, word in enumerate(words) if at and (word in english.AUXILIARIES or word in _VERBS))
    likely = (at for at, word in enumerate(words) if at and word.islower() and word.endswith(("s", "ed")))
    found = list(known)
    # In "The work phone is ..." and "The cost of a call is ...", the first of them is a noun.
    is_noun = len(found) > 1 and words[found[0]] in ("work", "cost") and words[found[1]] in english.AUXILIARIES
    return found[is_noun] if found else next(likely, None)


def _starts_value(word: str) -> bool:
    return english.is_name(word) or "@" in word


def _is_proper_name(word: str) -> bool:
    return word != word.lower() and not re.search(r"[@\d]", word) and not _DAY_OR_MONTH.fullmatch(word)
