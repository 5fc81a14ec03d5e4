"""Splitting an English sentence into what it is about and the value that it gives."""

import re
from dataclasses import dataclass

from agentmem_compilers.lifecycle import lexicon as english
from agentmem_compilers.lifecycle.regions import REGIONS
from agentmem_stores.sources.dates import MONTHS

NUMBER, NAME, PLAIN, DATE, ADDRESS = "number", "name", "plain", "date", "address"
_ANSWERED = re.compile(r"(?P<question>[^?]+\?)\s+(?P<answer>[^?]+)")
_FROM_TO = re.compile(r" from \S+(?: \S+){0,3}?(?= to )")
_ROLE = re.compile(r"(?:is|has become|became)(?: now)? (?:the .+ (?:of|at|for) .+|.+['\u2019]s \w[\w ]*)")
_ATTRIBUTE = re.compile("^(?:[Mm]y|[Oo]ur|[Tt]he) [a-z]|['\u2019]s [a-z]")
_CLAUSE = re.compile(r";|[a-z]{2}\. |, [a-z]| (?:and|but|or|because|when|while|which|who|if|unless|until|except) ")
_TIME_UNIT = re.compile(r"\b(?:second|minute|hour|day|week|month|year)s?\b")
_DAY_OR_MONTH = re.compile(rf"{'|'.join(MONTHS)}|(?:Mon|Tues|Wednes|Thurs|Fri|Satur|Sun)days?")
_VERBS = {"lives", "live", "resides", "works", "work", "costs", "cost", "reports", "belongs", "plays", "opens"}
_VERBS |= {"closes", "starts", "begins", "expires", "moved", "relocated", "died", "passed", "became", "speaks", "used"}
_LONGEST_VALUE, _PLACES = 6, {"seat", "workplace", "birth", "death", "founding"}


@dataclass(frozen=True)
class Statement:
    """A parsed sentence.

    `topic` is equal for sentences about the same thing. `is_single` means that the topic has one value at a time.
    """

    about: str
    value: str
    kind: str
    topic: tuple[str, ...]
    is_single: bool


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
        return _statement(rest, head, "", is_attribute=True)  # as in "Paris is the capital of France"
    start = next((at for at in range(verb + 1, len(words)) if _starts_value(words[at])), None)
    if start is None:
        links = english.PREPOSITIONS | english.ARTICLES | english.CHANGE
        start = next((at for at in range(verb + 1, len(words)) if words[at] not in links), len(words) - 1)
        if words[start].endswith("ed") and start + 2 < len(words) and words[start + 1] in links:  # "is employed as"
            start = next(at for at in range(start + 1, len(words)) if words[at] not in links or at + 1 == len(words))
    end = len(words)
    if _kind(words[start]) == NAME:
        end = max(at + 1 for at in range(start, end) if english.is_name(words[at]))
    link = [word for word in words[verb + 1 : start] if word not in english.CHANGE]
    is_copula = words[verb] in ("is", "became") or not english.CHANGE.isdisjoint(words[verb + 1 : start])
    # A thing can be in June and in Valencia, or a Honda and Japanese. "The X of Y" and a measure have one value.
    is_definite = " of " in head or _kind(" ".join(words[start:end])) == NUMBER
    is_attribute = is_copula and is_definite and bool(_ATTRIBUTE.search(head)) and not set(link) - {"to"}
    about, value = " ".join(words[:start] + words[end:]), " ".join(words[start:end])
    return _statement(about, value, " ".join(word for word in link if word != "to"), is_attribute)


def _statement(about: str, value: str, link: str, is_attribute: bool) -> Statement:
    kind, relations = _kind(value), english.relations(about)
    topic = [*english.bag(about), kind, *["region"] * bool(value in REGIONS and relations & _PLACES)]
    if not relations:  # "is 3 years old" and "is 4 m long" can both hold, and so can "is German" and "is in Paris"
        units = [word for word in _TIME_UNIT.sub("time", value).split() if word.isalpha() and word.islower()]
        topic += [link, *(units if kind == NUMBER else ())]
    inner = set(value.split()[1:-1]) & (english.PREPOSITIONS - {"of", "at"})
    is_simple = len(value.split()) <= _LONGEST_VALUE and not inner and not _CLAUSE.search(f"{value} ")
    has_one_value = relations & english.PLAIN_VALUED if kind == PLAIN else relations or is_attribute
    is_over = english.PAST.search(about) and not relations & english.TIMELESS
    return Statement(about, value, kind, tuple(topic), bool(is_simple and has_one_value and not is_over))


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


def _kind(value: str) -> str:
    if "@" in value:
        return ADDRESS
    if _DAY_OR_MONTH.fullmatch(value):
        return DATE
    return NUMBER if any(map(str.isdigit, value)) else NAME if english.is_name(value.split()[0]) else PLAIN
