"""Scores of replies, and their intervals."""

import json
import math
import re
import unicodedata
from collections import Counter
from collections.abc import Sequence
from statistics import fmean, stdev
from typing import Any

from agentmem_stores.sources.messages import ToolCall

_Z_95 = 1.959964
# A number stays whole, so that 18 is not found in 18.5 or -18. Scripts without spaces count by character.
_UNSPACED = "\u0e00-\u0e7f\u3040-\u30ff\u3400-\u9fff"
_WORD = re.compile(rf"(?:(?<!\w)-)?\d+(?:[.,]\d+)*(?![^\W_{_UNSPACED}])|[{_UNSPACED}]|[^\W_{_UNSPACED}]+")
_ARTICLES = {"a", "an", "the"}


def words(text: str) -> list[str]:
    """Lower-case words and numbers, without punctuation, thousands commas or trailing decimal zeros."""
    found = _WORD.findall(unicodedata.normalize("NFKC", text).casefold())
    return [re.sub(r"(?<=\d),(?=\d{3}\b)|\.0+$|(?<=\.\d)0+$", "", word) for word in found]


def contains_answer(reply: str, answers: Sequence[str]) -> bool:
    """Whether the reply holds one of the answers as whole words."""
    said = words(reply)
    for answer in answers:
        wanted = words(answer)
        if not wanted:  # symbols alone
            if answer in reply:
                return True
            continue
        ignored = _ARTICLES if set(wanted) - _ARTICLES else set()
        haystack, needle = (" ".join(word for word in text if word not in ignored) for text in (said, wanted))
        if f" {needle} " in f" {haystack} ":
            return True
    return False


def is_exact_answer(reply: str, answers: Sequence[str]) -> bool:
    return any(_telling(reply) == _telling(answer) for answer in answers)


def answer_f1(reply: str, answers: Sequence[str]) -> float:
    """The best overlap of words with an answer, as in SQuAD."""
    said, wanted = Counter(_telling(reply)), (Counter(_telling(answer)) for answer in answers)
    return max(2 * (said & own).total() / (said.total() + own.total()) for own in wanted)


def _telling(text: str) -> list[str]:
    said = words(text)
    return [word for word in said if word not in _ARTICLES] or said or [text.strip()]


def is_exact_call(made: Sequence[ToolCall], expected: Sequence[ToolCall]) -> bool:
    """The same tools with the same arguments, in any order. Case, outer spaces and null arguments do not count."""

    def spelled(calls: Sequence[ToolCall]) -> list[str]:
        return sorted(json.dumps([call.name, _comparable(call.arguments)], sort_keys=True) for call in calls)

    return spelled(made) == spelled(expected)


def call_scores(pairs: Sequence[tuple[Sequence[ToolCall], Sequence[ToolCall]]]) -> dict[str, Any]:
    """From the calls made and expected in each turn. A rate is None if there is no turn of its kind."""
    calling = [(made, expected) for made, expected in pairs if expected]
    right_tool = [sorted(c.name for c in made) == sorted(c.name for c in expected) for made, expected in calling]
    no_call = [not made for made, expected in pairs if not expected]
    return {
        "call_turns": len(calling),
        "right_tool": fmean(right_tool) if calling else None,
        "exact_call": fmean(is_exact_call(*pair) for pair in calling) if calling else None,
        "other_turns": len(no_call),
        "no_call": fmean(no_call) if no_call else None,
    }


def _comparable(value: Any) -> Any:
    if isinstance(value, dict):
        return {name: _comparable(inner) for name, inner in value.items() if inner is not None}
    if isinstance(value, list):
        return [_comparable(item) for item in value]
    if isinstance(value, str):
        return value.strip().casefold()
    return int(value) if isinstance(value, float) and value.is_integer() else value


def mean_interval(values: Sequence[float]) -> tuple[float, float]:
    """The 95 % interval of a mean of scores, or of their paired differences. One value bounds nothing."""
    margin = _Z_95 * stdev(values) / math.sqrt(len(values)) if len(values) > 1 else 1.0
    return fmean(values) - margin, fmean(values) + margin


def repetition(reply: str) -> float:
    """The share of three-word runs that already occurred in the reply."""
    said = words(reply)
    runs = list(zip(said, said[1:], said[2:], strict=False))
    return 1 - len(set(runs)) / len(runs) if runs else 0.0


def wilson_interval(successes: float, trials: int) -> tuple[float, float]:
    """The 95 % interval of a rate."""
    rate, spread = successes / trials, _Z_95**2 / trials
    centre = (rate + spread / 2) / (1 + spread)
    margin = math.sqrt(spread * rate * (1 - rate) + spread**2 / 4) / (1 + spread)
    return max(0.0, centre - margin), min(1.0, centre + margin)
