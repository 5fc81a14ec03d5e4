"""A fact or an exchange that a search found, and the text that shows several of them in a prompt."""

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from agentmem_compilers.models.embedding.acts import INSTRUCTION
from agentmem_stores.artifact import Array
from agentmem_stores.facts.records import GUESSED_AS, LedgerEntry, is_personal
from agentmem_stores.facts.turns import StoredTurn, TurnPassage
from agentmem_stores.sources.messages import ROLES

HEADER = "Oldest first:"
_LIKE_A_TURN = re.compile(r"\W*(?:\[|(?:\S+ ){0,2}[^\s:]+ ?[:\uff1a](?:\s|$)|(?i:user|assistant|system) ?:)")


@dataclass(frozen=True)
class Recollection:
    """A fact or an exchange that a search found.

    `text` is the fact, or `SPEAKER: WORDS` for each turn. A fact has an `entry`, and an exchange has `parts`.
    `key` is the order of arrival among facts and turns alike. `is_linked` means that another result bears on this one.
    In a search's best hits, `linked` lists those others, oldest first.
    """

    id: str
    text: str
    score: float
    metadata: dict[str, Any]
    scope: str | None
    source: str
    cosine: float
    key: int = field(repr=False)
    date: str = field(repr=False)
    vectors: Array = field(repr=False, compare=False)  # [P, width], of each passage that is shown
    entry: LedgerEntry | None = field(default=None, repr=False)
    parts: Sequence[tuple[StoredTurn, TurnPassage]] = field(default=(), repr=False, compare=False)
    relevance: float = field(default=0.0, repr=False)  # to the question, on the calibrated scale
    is_linked: bool = field(default=False, repr=False)
    is_unasked: bool = field(default=False, repr=False)  # it is shown only because it is in the profile
    linked: Sequence["Recollection"] = ()

    @classmethod
    def of_fact(cls, entry: LedgerEntry, vector: Array, cosine: float, score: float) -> "Recollection":
        fact, place = entry.fact, (entry.key, entry.date, vector[None])
        return cls(entry.id, fact.text, score, entry.fields, fact.scope, entry.source, cosine, *place, entry)

    @classmethod
    def of_exchange(
        cls, shown: Sequence[tuple[StoredTurn, TurnPassage]], cosine: float, score: float
    ) -> "Recollection":
        turn = next(turn for turn, _ in shown if turn.exchange == shown[-1][0].exchange)
        # Each turn is put on one line, so that no words can pass for another speaker's.
        text = "\n".join(" ".join(f"{_label(shown_turn)}: {part.text}".split()) for shown_turn, part in shown)
        metadata = turn.fields | {"turns": [shown_turn.id for shown_turn, _ in shown]}
        place = (turn.key, turn.date, np.stack([passage.vector for _, passage in shown]))
        return cls(turn.id, text, score, metadata, turn.scope or None, turn.source, cosine, *place, parts=shown)

    def without_reply(self) -> "Recollection":
        if len(self.parts) < 2 or self.parts[-1][0].key == self.key:
            return self
        return replace(self.of_exchange(self.parts[:-1], self.cosine, self.score), relevance=self.relevance)

    @property
    def exchange(self) -> int | None:
        return self.parts[-1][0].exchange if self.parts else None

    @property
    def words(self) -> str:
        """The words that `vector` stands for."""
        return self.parts[0][1].text if self.parts else self.text

    @property
    def vector(self) -> Array:
        first: Array = self.vectors[0]
        return first

    @property
    def shown(self) -> str:
        return fact_line(self.text) if self.entry else self.text

    @property
    def time(self) -> tuple[str, int]:
        return self.date, self.key

    @property
    def is_personal(self) -> bool:
        return self.entry is None or bool(self.entry.turns) or is_personal(self.entry.fact)

    @property
    def is_instruction(self) -> bool:
        return self.entry is not None and self.entry.fact.extra.get(GUESSED_AS) == INSTRUCTION

    @property
    def is_undated(self) -> bool:
        """Whether a prompt shows it at the top. Among the turns, an instruction could pass for part of a reply."""
        return self.is_instruction or (self.is_unasked and not self.is_linked)

    @property
    def turns(self) -> Sequence[str]:
        return self.entry.turns if self.entry else (self.id,)

    def record(self) -> dict[str, Any]:
        """Return the hit as `search --json` prints it."""
        shown = ("id", "text", "score", "source", "cosine", "scope", "metadata")
        linked = [{"id": link.id, "text": link.text, "date": link.date} for link in self.linked]
        return {name: getattr(self, name) for name in shown} | {"title": None, "linked": linked}


def fact_line(text: str) -> str:
    """Put a fact on one line, and in quotes if it would otherwise pass for a date or a speaker's turn."""
    line = " ".join(text.split())
    return json.dumps(line, ensure_ascii=False) if _LIKE_A_TURN.match(line) else line


def _label(turn: StoredTurn) -> str:
    """A speaker's name is put in quotes if it would otherwise pass for a date or for another role."""
    name = turn.speaker
    is_misleading = re.search(r"[\[:\uff1a]", name) or (name.casefold().strip() in ROLES and name != turn.role)
    return f"{turn.role} {json.dumps(name, ensure_ascii=False)}" if is_misleading else name


def as_text(found: Sequence[Recollection]) -> str:
    """Format results for a prompt, with the profile first.

    Facts that cannot bear on each other stay best first. Otherwise every result is dated, and the oldest comes first.
    """
    always = [item for item in found if item.is_undated]
    lines, found = [item.shown for item in always], [item for item in found if item not in always]
    may_change = len(found) > 1 and any(item.is_linked or item.is_personal for item in found)
    if not may_change and all(item.entry for item in found):
        return "\n".join([*lines, *(item.shown for item in found)])
    lines, day = [*lines, HEADER], ""
    for item in sorted(found, key=lambda item: item.time):
        lines.append(item.shown if item.date[:10] == day else f"[{item.date[:10]}] {item.shown}")
        day = item.date[:10]
    return "\n".join(lines)
