"""The days, months and years that a text names, and those that its relative words mean on a given day."""

import re
from collections.abc import Iterator
from contextlib import suppress
from datetime import date, timedelta

MONTHS = "January February March April May June July August September October November December".split()  # noqa: SIM905
_WEEKDAYS = "monday tuesday wednesday thursday friday saturday sunday".split()  # noqa: SIM905
_NUMBERS = "zero one two three four five six seven eight nine ten eleven twelve".split()  # noqa: SIM905
ANY_YEAR = "????"
_MONTH = "|".join(f"{name[:3]}(?:{name[3:]})?" for name in MONTHS) + "|Sept"
_NAMED = re.compile(
    r"(?<![\d-])(?P<iso>\d{4}-\d\d(?:-\d\d)?)(?!\d)"
    rf"|\b(?:(?P<day>\d\d?)(?:st|nd|rd|th)? (?:of )?|(?P<during>(?:in|during|of) ))?(?P<month>{_MONTH})\b\.?"
    r"(?: (?P<later_day>\d\d?)(?:st|nd|rd|th)?\b)?(?:,? (?P<year>\d{4})\b)?"
    r"|\b(?:in|during) (?P<whole_year>(?:19|20)\d\d)\b(?!-)",
    re.IGNORECASE,
)
_UNIT, _COUNT = "(?:day|week|month|year)", rf"(?:\d{{1,3}}|an?|{'|'.join(_NUMBERS)})"
_RELATIVE = re.compile(
    r"(?<!\bthe )(?<!\bmy )\b(?:(?P<near>(?:the day (?:before|after) )?(?:yesterday|tomorrow)|today|tonight|last night"
    r"|this (?:morning|afternoon|evening))"
    rf"|(?P<way>last|next|this) (?P<unit>week|month|year|{'|'.join(_WEEKDAYS)})"
    rf"|(?P<back>{_COUNT}) (?P<back_unit>{_UNIT})s? ago)\b(?!['\u2019]s)",
    re.IGNORECASE,
)
_WAYS = {"last": -1, "this": 0, "next": 1}


def first_period(text: str) -> str | None:
    return next(named_periods(text), None)


def named_periods(text: str) -> Iterator[str]:
    """Each as the start of an ISO date: YYYY, YYYY-MM or YYYY-MM-DD. `ANY_YEAR` stands for a year that is not given."""
    for found in _NAMED.finditer(text):
        day = found["day"] or found["later_day"]
        if whole := found["iso"] or found["whole_year"]:
            yield whole
        elif day or found["year"] or found["during"]:  # a bare May is likelier a verb
            month = 1 + [name[:3] for name in MONTHS].index(found["month"][:3].title())
            yield f"{found['year'] or ANY_YEAR}-{month:02}" + (f"-{int(day):02}" if day else "")


def with_dates_resolved(text: str, today: date) -> str:
    """As in "I moved on 7 May 2023" for "I moved yesterday". A week is named by its Monday."""

    def resolved(found: re.Match[str]) -> str:
        with suppress(ValueError, OverflowError):
            words = _spelled(*_meant(found, today))
            has_preposition = re.search(r"(?i)\b(?:by|since|until|from|for|of) $", text[: found.start()][-8:])
            return words.partition(" ")[2] if has_preposition else words
        return found[0]

    return _RELATIVE.sub(resolved, text)


def relative_periods(text: str, today: date) -> Iterator[str]:
    """Like `named_periods`, for words such as "last week", which gives its seven days."""
    for found in _RELATIVE.finditer(text):
        with suppress(ValueError, OverflowError):
            day, unit = _meant(found, today)
            days = [day + timedelta(number) for number in range(7 if unit == "week" else 1)]
            yield from (each.isoformat()[: {"year": 4, "month": 7}.get(unit, 10)] for each in days)


def _meant(found: re.Match[str], today: date) -> tuple[date, str]:
    """The first day of the period, and its unit."""
    if near := (found["near"] or "").lower():
        way = -1 if near.endswith(("yesterday", "last night")) else int(near.endswith("tomorrow"))
        return today + timedelta(way * (2 if near.startswith("the day") else 1)), "day"
    if found["back"]:
        word, unit = found["back"].lower(), found["back_unit"].lower()
        steps = -(int(word) if word.isdigit() else _NUMBERS.index(word) if word in _NUMBERS else 1)
    else:
        steps, unit = _WAYS[found["way"].lower()], found["unit"].lower()
    if unit in _WEEKDAYS:
        ahead = _WEEKDAYS.index(unit) - today.weekday()
        return today + timedelta({-1: ahead % 7 - 7, 0: ahead, 1: ahead % 7 or 7}[steps]), "day"
    if unit in ("day", "week"):
        return today + timedelta(steps if unit == "day" else 7 * steps - today.weekday()), unit
    year, month = divmod(12 * today.year + today.month - 1 + steps * (12 if unit == "year" else 1), 12)
    return date(year, month + 1, 1), unit


def _spelled(day: date, unit: str) -> str:
    month = f"{MONTHS[day.month - 1]} {day.year}"
    return {"day": f"on {day.day} {month}", "week": f"in the week of {day.day} {month}", "month": f"in {month}"}.get(
        unit, f"in {day.year}"
    )
