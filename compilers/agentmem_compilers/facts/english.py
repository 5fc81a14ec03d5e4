"""Guessing what an English sentence says: its words and names, what it is about, and the value that it gives.

These are guesses from word lists. They may link facts or pick a probe's answer, but they never end a fact.
"""

import re
import unicodedata
from dataclasses import dataclass

from agentmem_stores.sources.dates import MONTHS

_RELATIONS = {
    "seat": r"(?:lives?|living|resides?|residing|based|headquartered|settled) (?:in|at)|(?:moved|relocated) to"
    r"|residence|home (?:city|town)|headquarters?(?: location)?|head office|hq",
    "employer": r"(?:works?|working|employed) (?:at|for|by)|employer",
    "job": r"(?:works?|working|employed) as|occupation|profession|job(?: title)?",
    "workplace": r"(?:works?|working) in",
    "birth": r"born(?: in| on| at)?|birthplace|birthday|(?:place|date) of birth",
    "death": r"(?:died|passed away) (?:in|on|at)|(?:place|date) of death",
    "founding": r"(?:founded|established|formed) (?:in|on)",
    "price": r"costs?|priced at|price",
    "spouse": r"married to|spouse|wife|husband",
    "manager": r"reports to|managed by|manager|boss|supervisor",
    "chief": r"ceo|chief executive(?: officer)?",
    "owner": r"owned by|owner|belongs to",
    "maker": r"(?:made|produced|manufactured) by|manufacturer|maker",
    "developer": r"developed by|developer",
    "team": r"plays for",
    "capital": r"capital(?: city)?",
    "phone": r"(?:tele)?phone(?: number)?",
    "email": r"e-?mail(?: address)?",
    "address": r"address",
    "deadline": r"due(?: on| by| date)?|deadline",
    "opening": r"opens at",
    "closing": r"closes at",
    "start": r"(?:starts|begins) (?:at|on)|(?:scheduled|rescheduled|postponed) (?:for|to)",
    "expiry": r"expires (?:on|in|at)|expiry(?: date)?",
    "plan": r"plan|tier",
    "status": r"status",
    "favourite": r"favou?rite|preferred",
    "colour": r"colou?r",
}
"""The wordings of some common relations, by which facts that may bear on each other are linked."""

_RELATION = re.compile("|".join(rf"\b(?P<{name}>{wordings})\b" for name, wordings in _RELATIONS.items()))
_WORD = re.compile(r"\w+(?:[.@/:-]\w+)*[+#]*")
_POSSESSIVE = re.compile("['\u2019]s\\b")
MANY = re.compile(
    r"\b(?:also|too|another|as well|one of|speaks?|spoken|languages|likes?|loves?|enjoys?|hobb(?:y|ies)|knows?|owns"
    r"|interests?|skills?|allerg\w+|visit(?:s|ed)|friends?|child(?:ren)?|sons?|daughters?|siblings?|brothers?"
    r"|sisters?|parents|cousins?|colleagues?|pets?|dogs?|cats?|members?|awards?|tags?|borders?|neighbou?rs?"
    r"|ingredients?|contains?|includes?|supports?|features?|alias(?:es)?|nicknames?"
    r"|depend(?:s|enc(?:y|ies))|requires?|imports?|calls|uses|takes|medic(?:ation|ine)s?|prescri\w+|symptoms?"
    r"|attend(?:s|ed)|sells|offers|maintains|plays(?! for)|works (?:on|with)|related to)\b"
)
"""These words show that a relation can have several values."""
NEGATION = re.compile("\\b(?:no longer|any ?more|never|not|cannot)\\b|n['\u2019]t\\b")
CHANGE = {"now", "currently", "current", "new", "recently", "just", "since", "still", "today", "nowadays", "instead"}
CHANGE |= {"changed", "become", "became", "updated", "switched", "raised", "lowered"}
AUXILIARIES = {"is", "are", "was", "were", "am", "has", "have", "had", "will", "does", "do", "did", "can"}
PREPOSITIONS = {"in", "at", "on", "to", "for", "by", "as", "with", "from", "of", "into", "near", "through"}
ARTICLES = {"a", "an", "the"}
_FILLERS = CHANGE | AUXILIARIES | PREPOSITIONS | ARTICLES | {"been", "be", "its", "it", "and", "or", "that", "this"}
_ALSO_NAMES = {"will", "can", "new", "just"}
_ASKING = {"what", "which", "who", "whom", "whose", "where", "when", "why", "how", "tell", "me", "name", "please", "i"}

_ANSWERED = re.compile(r"(?P<question>[^?]+\?)\s+(?P<answer>[^?]+)")
_FROM_TO = re.compile(r" from \S+(?: \S+){0,3}?(?= to )")
_ROLE = re.compile(r"(?:is|has become|became)(?: now)? (?:the .+ (?:of|at|for) .+|.+['\u2019]s \w[\w ]*)")
_DAY_OR_MONTH = re.compile(rf"{'|'.join(MONTHS)}|(?:Mon|Tues|Wednes|Thurs|Fri|Satur|Sun)days?")
_VERBS = {"lives", "live", "resides", "works", "work", "costs", "cost", "reports", "belongs", "plays", "opens"}
_VERBS |= {"closes", "starts", "begins", "expires", "moved", "relocated", "died", "passed", "became", "speaks", "used"}


def tokens(text: str) -> list[str]:
    """Split a text into words as they are written, keeping codes such as C++ and AB-12 whole."""
    return _WORD.findall(_POSSESSIVE.sub("", unicodedata.normalize("NFKC", text)))


def content(text: str) -> list[str]:
    """Return the words that carry meaning, in order and in lower case."""
    return [word for word in _folded(text) if word not in _FILLERS and word not in _ASKING]


def names(text: str, *, first: bool = True) -> set[str]:
    """Return the capitalised words and the numbers, spelled as `content` spells them.

    Without `first`, the opening word is never taken for a name.
    """
    pairs = list(zip(tokens(text), _folded(text), strict=True))[0 if first else 1 :]
    found = {folded for word, folded in pairs if is_name(word) and not _RELATION.fullmatch(folded)}
    return found - _FILLERS - _ASKING


def is_name(word: str) -> bool:
    return word != word.lower() or any(map(str.isdigit, word))


def relations(text: str) -> set[str]:
    return {match.lastgroup or "" for match in _RELATION.finditer(text.casefold())}


def bag(text: str) -> list[str]:
    """Return a phrase's sorted key words, which are the same for its different wordings.

    A number stays with the word before it, and `from` with the word after it.
    """
    words = _folded(text)
    found: list[str] = []
    for word in _RELATION.sub(
        lambda match: f"<{match.lastgroup}>", " ".join(w for w in words if w not in CHANGE)
    ).split():
        if found and (word.isdigit() or found[-1] == "from"):
            found[-1] += f" {word}"
        elif word not in _FILLERS or word == "from":
            found.append(word)
    return sorted(found)


def _folded(text: str) -> list[str]:
    """Return the words in lower case, except a small word that is part of a name, as in Plan A, Will or New York."""
    folded = []
    for place, word in enumerate(tokens(text)):
        is_small = (lower := word.casefold()) in _FILLERS or lower in _ASKING
        is_capitalised = word not in (lower, "I", "The") and (place > 0 or lower in _ALSO_NAMES)
        folded.append(word.title() if is_small and is_capitalised else lower)
    return folded


@dataclass(frozen=True)
class ParsedSentence:
    """In "Ana lives in Paris", `about` is "Ana lives in", and `value` is "Paris"."""

    about: str
    value: str

    @property
    def has_number(self) -> bool:
        return "@" not in self.value and any(map(str.isdigit, self.value))


def answered(text: str) -> tuple[str, str] | None:
    """Split a fact that is written as a question and its answer. Return None for any other fact."""
    match = _ANSWERED.fullmatch(text.strip())
    return (match["question"], match["answer"].removesuffix(".")) if match else None


def parse(text: str) -> ParsedSentence | None:
    """Parse a sentence. Return None for a negation, a question, or a sentence in which no verb or value is found."""
    if NEGATION.search(text) or "?" in text:
        return None
    words = _FROM_TO.sub("", text).rstrip(".! \n").split()
    while words and words[-1] in CHANGE:
        words.pop()
    if (verb := _verb(words)) is None or verb + 1 == len(words):
        return None
    head, rest = " ".join(words[:verb]), " ".join(words[verb:])
    if _ROLE.fullmatch(rest) and all(map(is_name, words[:verb])) and words[0] != "The" and "'s" not in head:
        return ParsedSentence(rest, head)  # as in "Paris is the capital of France"
    start = next((at for at in range(verb + 1, len(words)) if _starts_value(words[at])), None)
    if start is None:
        links = PREPOSITIONS | ARTICLES | CHANGE
        start = next((at for at in range(verb + 1, len(words)) if words[at] not in links), len(words) - 1)
        if words[start].endswith("ed") and start + 2 < len(words) and words[start + 1] in links:  # "is employed as"
            start = next(at for at in range(start + 1, len(words)) if words[at] not in links or at + 1 == len(words))
    end = len(words)
    if _is_proper_name(words[start]):
        end = max(at + 1 for at in range(start, end) if is_name(words[at]))
    return ParsedSentence(" ".join(words[:start] + words[end:]), " ".join(words[start:end]))


def _verb(words: list[str]) -> int | None:
    """Return the position of the first known verb, or else of the first later word that looks like a verb."""
    known = (at for at, word in enumerate(words) if at and (word in AUXILIARIES or word in _VERBS))
    likely = (at for at, word in enumerate(words) if at and word.islower() and word.endswith(("s", "ed")))
    found = list(known)
    # In "The work phone is ..." and "The cost of a call is ...", the first of them is a noun.
    is_noun = len(found) > 1 and words[found[0]] in ("work", "cost") and words[found[1]] in AUXILIARIES
    if is_noun:
        return found[1]
    return found[0] if found else next(likely, None)


def _starts_value(word: str) -> bool:
    return is_name(word) or "@" in word


def _is_proper_name(word: str) -> bool:
    return word != word.lower() and not re.search(r"[@\d]", word) and not _DAY_OR_MONTH.fullmatch(word)
