"""Comparing a field with a bound, as in `--where 'price<10'` or `--where 'date>=2024-05'`."""

import operator
import re
from contextlib import suppress
from functools import lru_cache

from agentmem_stores.sources.dates import first_period
from agentmem_stores.sources.fields import Fields

SIGNS = {"<=": operator.le, ">=": operator.ge, "<": operator.lt, ">": operator.gt}
_NUMBER, _ISO = re.compile(r"[-+]?(?:\d+\.?\d*|\.\d+)(?:e[-+]?\d{1,3})?"), re.compile(r"\d{4}(?:-\d\d){0,2}")


def is_bound(text: str) -> bool:
    return bool(_NUMBER.fullmatch(text := text.strip().lower()) or _date(text))


@lru_cache(2**14)
def in_range(value: str, sign: str, bound: str) -> bool:
    """Compare two numbers, or two dates at the coarser one's precision, so every day of May is `<=2024-05`.

    A value of any other kind is never in range.
    """
    value, bound = value.strip().lower(), bound.strip().lower()
    if _NUMBER.fullmatch(value) and _NUMBER.fullmatch(bound):
        return bool(SIGNS[sign](float(value), float(bound)))
    if not (date := _date(value)) or not (limit := _date(bound)):
        return False
    shared = min(len(date), len(limit))
    return bool(SIGNS[sign](date[:shared], limit[:shared]))


def _date(text: str) -> str | None:
    if _ISO.fullmatch(text):
        return text
    period = first_period(text) if re.search("[a-z]{3}", text) else None
    if period and period[0].isdigit():
        return period
    with suppress(ValueError):
        moment = Fields({"date": text.upper()}, ["date"]).moment("date")
        return moment and moment[: None if ":" in text else len("YYYY-MM-DD")]
    return None
