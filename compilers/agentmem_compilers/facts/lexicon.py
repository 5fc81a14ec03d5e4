"""English word lists and helpers for guessing whether two facts are about the same thing."""

import re
import unicodedata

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
