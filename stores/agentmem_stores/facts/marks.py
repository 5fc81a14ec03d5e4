"""The optional marks on a fact's record: when it ends, and whether it is in the profile that every prompt gets."""

import re
from contextlib import suppress
from dataclasses import replace

from agentmem_stores.collection.database import Database
from agentmem_stores.sources.fields import Fields
from agentmem_stores.sources.kinds import Fact
from agentmem_stores.sources.tables import field_name

_FIRST_PERSON = re.compile(r"\b(?:I(?! is\b| of\b|[.,-])|[Mm]y|[Ww]e|[Oo]ur|me)\b|(?:^|[.!?] )i\b|\bi['\u2019]m\b")
_VITAL = re.compile(
    r"(?i)\b(?:all?erg|anaphyla|intoleran|co?eliac|diabet|epilep|asthma|pregnant|pacemaker|blood thinner|wheelchair"
    r"|vegan\b|vegetarian\b|halal\b|kosher\b|my pronouns)"
)
_MARKS = ("valid_until", "profile")
_ANSWERS = {"true": True, "yes": True, "1": True, "false": False, "no": False, "0": False}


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
    """Tell whether a fact belongs in the profile: it is marked so, or is unmarked, personal and vital."""
    marked = profile_mark(fact)
    return is_vital(fact.text) and is_personal(fact) if marked is None else marked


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
