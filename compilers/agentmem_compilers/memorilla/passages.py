"""Passages as text for a prompt, within a budget."""

import re
from bisect import bisect_right
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from agentmem_stores.collection.records import Passage

_BETWEEN = "\n\n"


@dataclass(frozen=True)
class Context:
    """`passages` are those that are in `text`, at least in part."""

    text: str
    passages: Sequence[Passage]
    tokens: int
    was_cut: bool


def as_context(passages: Sequence[Passage], count: Callable[[str], int], budget: int | None = None) -> Context:
    """The passages in order. If they exceed `budget` tokens, the text ends at the last word that fits."""
    texts = [f"{passage.title}: {passage.text}" if passage.title else passage.text for passage in passages]
    text = _BETWEEN.join(texts)
    if (tokens := count(text)) <= (tokens if budget is None else budget):
        return Context(text, passages, tokens, False)
    ends = [0, *(word.end() for word in re.finditer(r"\S{1,24}", text))]
    end = ends[max(0, bisect_right(ends, budget or 0, key=lambda end: count(text[:end])) - 1)]
    kept = [passage for i, passage in enumerate(passages) if len(_BETWEEN.join([*texts[:i], ""])) < end]
    return Context(text[:end], kept, count(text[:end]), True)
