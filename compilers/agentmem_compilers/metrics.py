"""Scores of replies, and their intervals."""

import json
import math
import re
import unicodedata
from collections import Counter, defaultdict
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
    reply_words = words(reply)
    for answer in answers:
        answer_words = words(answer)
        if not answer_words:  # the answer has only symbols
            if answer in reply:
                return True
            continue
        ignored = _ARTICLES if set(answer_words) - _ARTICLES else set()
        haystack, needle = (
            " ".join(word for word in text if word not in ignored) for text in (reply_words, answer_words)
        )
        if f" {needle} " in f" {haystack} ":
            return True
    return False


def is_exact_answer(reply: str, answers: Sequence[str]) -> bool:
    return any(_content_words(reply) == _content_words(answer) for answer in answers)


def answer_f1(reply: str, answers: Sequence[str]) -> float:
    """The best overlap of words with an answer, as in SQuAD."""
    predicted, references = Counter(_content_words(reply)), (Counter(_content_words(answer)) for answer in answers)
    return max(2 * (predicted & gold).total() / (predicted.total() + gold.total()) for gold in references)


def _content_words(text: str) -> list[str]:
    """The words without articles. A text with only articles keeps them, and one with no words stays whole."""
    all_words = words(text)
    return [word for word in all_words if word not in _ARTICLES] or all_words or [text.strip()]


def is_exact_call(made: Sequence[ToolCall], expected: Sequence[ToolCall]) -> bool:
    """Whether the calls have the same tools and arguments, in any order.

    Case, outer spaces and null arguments do not count.
    """

    def as_json(calls: Sequence[ToolCall]) -> list[str]:
        return sorted(json.dumps([call.name, _comparable(call.arguments)], sort_keys=True) for call in calls)

    return as_json(made) == as_json(expected)


def call_scores(pairs: Sequence[tuple[Sequence[ToolCall], Sequence[ToolCall]]]) -> dict[str, Any]:
    """Score the calls made in each turn against those expected. A rate is None if no turn is of its kind."""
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
    """The 95 % interval of a mean of scores, or of their paired differences. A single value gets a margin of 1."""
    margin = _Z_95 * stdev(values) / math.sqrt(len(values)) if len(values) > 1 else 1.0
    return fmean(values) - margin, fmean(values) + margin


def repetition(reply: str) -> float:
    """The share of word trigrams that occurred earlier in the reply."""
    reply_words = words(reply)
    trigrams = list(zip(reply_words, reply_words[1:], reply_words[2:], strict=False))
    return 1 - len(set(trigrams)) / len(trigrams) if trigrams else 0.0


def wilson_interval(successes: float, trials: int) -> tuple[float, float]:
    """The 95 % interval of a rate."""
    rate, spread = successes / trials, _Z_95**2 / trials
    centre = (rate + spread / 2) / (1 + spread)
    margin = math.sqrt(spread * rate * (1 - rate) + spread**2 / 4) / (1 + spread)
    return max(0.0, centre - margin), min(1.0, centre + margin)


def difference_interval(differences: Sequence[float], groups: Sequence[object]) -> tuple[float, float]:
    """The 95 % interval of the mean of paired differences from -1 to 1, where those of one group are not independent.

    Two imagined differences widen it, so that a few ties do not pass for certainty.
    """
    mean, residuals = fmean(differences), defaultdict[object, float](float)
    for difference, group in zip(differences, groups, strict=True):
        residuals[group] += difference - mean
    margin = _Z_95 * math.sqrt(sum(residual**2 for residual in residuals.values()) + 2) / len(differences)
    return max(-1.0, mean - margin), min(1.0, mean + margin)
