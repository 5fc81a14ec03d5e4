"""What a fact's record may say besides the fact: when it ends, and that it belongs to the standing profile."""

import re
from dataclasses import replace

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
    """`valid_until` in the ledger's spelling. A date alone holds to the end of its day. Raises ValueError."""
    fields = Fields(fact.extra, ["valid_until"])
    if (moment := fields.moment("valid_until")) is None:
        return None
    end = moment if ":" in fields.text("valid_until") else moment.replace("T00:00:00", "T23:59:59.999999")
    if fact.valid_from and end <= fact.valid_from:
        raise fields.error("valid_until", "is not after valid_from")
    return end


def profile_mark(fact: Fact) -> bool | None:
    """What the record's `profile` says, if it is a yes or a no."""
    return _ANSWERS.get(str(Fields(fact.extra, ["profile"]).raw("profile")).strip().lower()) if fact.extra else None


def changes_marks(given: Fact, stored: Fact) -> bool:
    """Whether a record gives an end or a word on the profile that the stored one does not."""
    new, old = (Fields(fact.extra, _MARKS) for fact in (given, stored))
    return any(new.has(name) and new.raw(name) != old.raw(name) for name in _MARKS)


def with_marks(given: Fact, stored: Fact) -> Fact:
    """The stored fact, with the fields that the record gives."""
    named = {field_name(name) for name, value in given.extra.items() if value not in (None, "")}
    kept = {name: value for name, value in stored.extra.items() if field_name(name) not in named}
    return replace(stored, extra=kept | {name: v for name, v in given.extra.items() if field_name(name) in named})


def is_standing(fact: Fact) -> bool:
    """Whether it must be known whatever is asked."""
    marked = profile_mark(fact)
    return is_vital(fact.text) and is_personal(fact) if marked is None else marked


def is_vital(text: str) -> bool:
    return bool(_VITAL.search(text))


def is_personal(fact: Fact) -> bool:
    return bool(fact.scope) or is_first_person(fact.text)


def is_first_person(text: str) -> bool:
    return bool(_FIRST_PERSON.search(text))
