"""Passages as text for a prompt, within a budget."""

import re
from bisect import bisect_right
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from agentmem_stores.collection.records import Passage

_BETWEEN = "\n\n"


@dataclass(frozen=True)
class Context:
    """The text for a prompt. `passages` are those that it contains, at least in part."""

    text: str
    passages: Sequence[Passage]
    tokens: int
    was_cut: bool


def as_context(
    passages: Sequence[Passage], count: Callable[[str], int], budget: int | None = None, *, ranked: bool = True
) -> Context:
    """Join passages into one text. If it exceeds `budget` tokens, it is cut after the last word that fits.

    `ranked` passages come best first and are written in reverse, so that the best stands next to the question.
    """
    texts = [f"{passage.title}: {passage.text}" if passage.title else passage.text for passage in passages]

    def joined(number: int, end: int | None = None) -> str:
        """Join the passages before `number`, and the first `end` characters of that one."""
        kept = [*texts[:number], texts[number][:end]]
        return _BETWEEN.join(reversed(kept) if ranked else kept)

    text = joined(len(texts) - 1) if texts else ""
    if (tokens := count(text)) <= (tokens if budget is None else budget):
        return Context(text, passages, tokens, False)
    ends = [
        (number, word.end())
        for number, passage_text in enumerate(texts)
        for word in re.finditer(r"\S{1,24}", passage_text)
    ]
    if not (fitting := bisect_right(ends, budget or 0, key=lambda end: count(joined(*end)))):
        return Context("", [], 0, True)
    number, end = ends[fitting - 1]
    return Context(text := joined(number, end), passages[: number + 1], count(text), True)
