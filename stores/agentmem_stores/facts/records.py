"""What a fact store holds, and what it reads off a fact's record: the topics that it states, and its marks.

A fact supersedes another only on a topic that its record states outright, and never on a guess. The marks are optional:
when the fact ends, and whether it is in the profile that every prompt gets.
"""

import json
import re
import unicodedata
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from datetime import UTC, datetime
from typing import Any

from agentmem_stores.collection.database import Database
from agentmem_stores.hashing import content_hash
from agentmem_stores.sources.fields import Fields
from agentmem_stores.sources.kinds import Fact
from agentmem_stores.sources.tables import field_name

MAX_FACT_CHARACTERS = 4000

# A fact's place.
STORED = "stored"  # in the searchable layer
KNOWN = "known"  # known to the model already
TRAINED = "trained"  # trained into the adapter

# A fact's label, which routing gives it.
NON_WRITE = "non-write"  # the model needs no reminder of it
WRITE_NEW = "write-new"  # the model lacks it
WRITE_UPDATE = "write-update"  # the model, or an earlier fact, has another value

_FIRST_PERSON = re.compile(r"\b(?:I(?! is\b| of\b|[.,-])|[Mm]y|[Ww]e|[Oo]ur|me)\b|(?:^|[.!?] )i\b|\bi['\u2019]m\b")
_VITAL = re.compile(
    r"(?i)\b(?:all?erg|anaphyla|intoleran|co?eliac|diabet|epilep|asthma|pregnant|pacemaker|blood thinner|wheelchair"
    r"|vegan\b|vegetarian\b|halal\b|kosher\b|my pronouns)"
)
GUESSED_AS = "guessed_as"  # the field of a user's sentence that the encoder took for vital, or for an instruction
_MARKS = ("valid_until", "profile")
_ANSWERS = {"true": True, "yes": True, "1": True, "false": False, "no": False, "0": False}


@dataclass(frozen=True)
class Probe:
    """The questions that test whether a model knows a fact, and their right `answers`.

    `questions` start with the one in the fact's record. `cloze` is the fact's text with the answer left out. `held_out`
    is a wording that is never trained on.
    """

    questions: tuple[str, ...]
    answers: tuple[str, ...]
    cloze: str | None = None
    held_out: str | None = None

    @property
    def first_question(self) -> str:
        return next(iter(self.questions), self.held_out or "")


@dataclass(frozen=True)
class Claim:
    """A fact's statement that `topic` has a value. `values` are different names for that one value.

    An `exclusive` claim cannot hold together with another value for the same topic.
    """

    topic: str
    values: tuple[str, ...]
    exclusive: bool = True


@dataclass(frozen=True)
class Verdict:
    """The routing decision on a fact.

    `by` names what decided: `rule`, `probe`, `audit`, `screen`, `small` or `large`. `mistaken` means that an audit
    overruled the router.
    """

    label: str
    by: str
    reason: str
    probe: Probe | None = None
    mistaken: bool = False


@dataclass(frozen=True)
class RouterSample:
    """A training example for the router: the result of probing a fact, and each model's fp32 features of it."""

    need: float
    stale: float
    small: bytes | None
    large: bytes


@dataclass(frozen=True)
class LedgerEntry:
    """A fact in the ledger. `key` is its order of arrival; `label` is None until it is routed.

    It holds from `since` and before `until`. `replaces` is the key of the fact that it superseded, and `successor` the
    key of the fact that superseded it. `is_standing` means that it is in the profile. `turns` are the ids of the turns
    that it was taken from.
    """

    key: int
    id: str
    fact: Fact
    source: str
    arrived: str
    place: str
    label: str | None
    by: str | None
    reason: str
    probe: Probe | None
    since: str
    until: str | None
    replaces: int | None
    successor: int | None
    is_standing: bool = False
    turns: tuple[str, ...] = ()

    @property
    def date(self) -> str:
        """The time when the fact began to hold, or else when it arrived."""
        return self.fact.valid_from or self.arrived

    @property
    def fields(self) -> dict[str, Any]:
        """The metadata that filters test and that a search hit shows."""
        known = {"kind": "fact", "date": self.date, "profile": self.is_standing, "turns": list(self.turns)}
        return known | self.fact.extra | {"subject": self.fact.subject, "relation": self.fact.relation}

    def holds_at(self, moment: str) -> bool:
        return self.since <= moment and (self.until is None or moment < self.until)


@dataclass(frozen=True)
class Round:
    """A consolidation, which saw the facts up to `last_key`. Only a recent one has its adapter's `checksum`."""

    version: int
    last_key: int
    checksum: str | None


def fact_hash(fact: Fact) -> str:
    """Hash a fact without its unknown fields, so that a new export of the same facts changes nothing."""
    return content_hash({name: value for name, value in asdict(fact).items() if name != "extra"})


def fact_from_json(text: str) -> Fact:
    return Fact(**with_tuples(text))


def with_tuples(text: str) -> dict[str, Any]:
    return {name: tuple(value) if isinstance(value, list) else value for name, value in json.loads(text).items()}


def clock() -> str:
    return datetime.now(UTC).isoformat(timespec="seconds")


def precise_time() -> str:
    return datetime.now(UTC).isoformat(timespec="microseconds")


def plain(text: str) -> str:
    """Normalise a text's case, spacing and final punctuation, so that two texts can be compared."""
    return " ".join(unicodedata.normalize("NFKC", text).casefold().split()).rstrip(".?! ")


def id_topic(fact: Fact) -> str:
    return content_hash("id", fact.id)


def question_topic(question: str) -> str:
    return content_hash("question", plain(question))


def stated_topics(fact: Fact) -> list[str]:
    """Return the topics of the record's question, and of its subject and relation."""
    topics = [question_topic(fact.question)] if fact.question else []
    if fact.subject and fact.relation:
        topics.append(content_hash("stated relation", plain(fact.subject), plain(fact.relation.replace("_", " "))))
    return topics


def end_of(fact: Fact) -> str | None:
    """Return `valid_until` as an ISO time. A date alone means the end of that day. Raises ValueError if invalid."""
    fields = Fields(fact.extra, ["valid_until"])
    if (moment := fields.moment("valid_until")) is None:
        return None
    end = moment if ":" in fields.text("valid_until") else moment.replace("T00:00:00", "T23:59:59.999999")
    if fact.valid_from and end <= fact.valid_from:
        raise fields.error("valid_until", "is not after valid_from")
    return end


def profile_mark(fact: Fact) -> bool | None:
    """Return the record's `profile` field as a boolean, or None if it is neither a yes nor a no."""
    return _ANSWERS.get(str(Fields(fact.extra, ["profile"]).raw("profile")).strip().lower()) if fact.extra else None


def changes_marks(given: Fact, stored: Fact) -> bool:
    """Tell whether `given` sets `valid_until` or `profile` to another value than `stored` has."""
    new, old = (Fields(fact.extra, _MARKS) for fact in (given, stored))
    return any(new.has(name) and new.raw(name) != old.raw(name) for name in _MARKS)


def with_marks(given: Fact, stored: Fact) -> Fact:
    """Return the stored fact, with its extra fields overridden by those that `given` fills in."""
    named = {field_name(name) for name, value in given.extra.items() if value not in (None, "")}
    kept = {name: value for name, value in stored.extra.items() if field_name(name) not in named}
    return replace(stored, extra=kept | {name: v for name, v in given.extra.items() if field_name(name) in named})


def is_standing(fact: Fact) -> bool:
    """Tell whether a fact belongs in the profile: it is marked so, or is unmarked and guessed to."""
    if (marked := profile_mark(fact)) is not None:
        return marked
    return GUESSED_AS in fact.extra or (is_vital(fact.text) and is_personal(fact))


def store_marks(database: Database, key: int, fact: Fact) -> None:
    """Store the fact's end and its place in the profile, if it has them."""
    with suppress(ValueError):  # new records are checked, but a field that format 1 never read may hold anything
        if is_standing(fact):
            database.run("INSERT INTO profile VALUES (?, ?)", key, fact.scope or "")
        if end := fact.extra and end_of(fact):
            database.run("INSERT INTO fact_ends VALUES (?, ?)", key, end)


def vital_words(text: str) -> set[str]:
    return {word.casefold() for word in _VITAL.findall(text)}


def is_vital(text: str) -> bool:
    """Tell whether a text mentions something that must never be overlooked, such as an allergy or a diet."""
    return bool(_VITAL.search(text))


def is_personal(fact: Fact) -> bool:
    return bool(fact.scope) or is_first_person(fact.text)


def is_first_person(text: str) -> bool:
    return bool(_FIRST_PERSON.search(text))
