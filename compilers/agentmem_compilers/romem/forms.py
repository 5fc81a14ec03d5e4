"""The ways to lay entries out for a reader, and checking a text against the steps that it came from."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from agentmem_compilers.metrics import words
from agentmem_stores.bank import Entry

_SENTENCE_END = re.compile(r"(?<=[^\W\dA-Z]{2}[.!?])\s+(?![a-z])|(?<=[\d)\"][.!?])\s+(?![a-z])|(?<=\u3002)|\n+")
_NAME_OR_NUMBER = re.compile(r"\d+(?:[.,]\d+)*\w*|[^\W\d_]+")
_LONGEST_EVIDENCE = 400
# Our own labels, and words that are capitalised for starting a sentence.
_NO_NAMES = frozenset(
    words("Q A Question Answer The An It He She They This That There In On At His Her Its I We Yes No")
)


def evidence(entry: Entry) -> str:
    """The observation's sentence that has most of the action's words, and then of the question's."""
    done, asked = set(words(entry.action)), set(words(entry.question))

    def overlap(sentence: str) -> float:
        own = set(words(sentence))
        return 2 * len(own & done) / max(1, len(done)) + len(own & asked) / max(1, len(asked))

    sentences = [own.strip() for own in _SENTENCE_END.split(entry.observation) if own.strip()]
    return max(sentences, key=overlap, default="")[:_LONGEST_EVIDENCE]


def exchange(entry: Entry) -> str:
    return " ".join((f"Q: {entry.question} A: {entry.action}" if entry.question else entry.action).split())


def _row(entry: Entry) -> str:
    return "| " + " | ".join(" ".join(own.replace("|", "/").split()) for own in (entry.question, entry.action)) + " |"


FORMS: dict[str, Callable[[Entry], str]] = {
    "raw": lambda entry: f"{entry.observation}\n{exchange(entry)}".strip(),
    "observations": lambda entry: entry.observation,
    "evidence": evidence,
    "answers": exchange,
    "evidence and answers": lambda entry: f"{evidence(entry)} {exchange(entry)}".strip(),
    "table": _row,
    "notes": lambda entry: entry.note,
}
NOTES, REWRITTEN = "notes", "rewritten"
FIXED = tuple(form for form in FORMS if form != NOTES)
"""Those that code alone makes of the raw steps."""
NOTE_SEEDS = ("evidence and answers", "answers", "evidence")
"""Those short enough for the write operator to learn from. An untrained one writes the first."""


@dataclass(frozen=True)
class Layout:
    form: str
    newest_first: bool = False

    def __str__(self) -> str:
        return self.form + ", newest first" * self.newest_first

    def context(self, entries: Sequence[Entry]) -> str:
        lines = [FORMS[self.form](entry) for entry in (entries[::-1] if self.newest_first else entries)]
        header = ["| Question | Answer |", "|---|---|"] * (self.form == "table")
        return "\n".join(header + [line for line in lines if line])


# Stored operators score these by their place, so a new one goes at the end. In the last, the operator writes freely.
LAYOUTS = (*(Layout(form, order) for form in FORMS for order in (False, True)), Layout(REWRITTEN))
RAW = LAYOUTS[0]


def invented(text: str, entries: Sequence[Entry], question: str = "") -> tuple[str, ...]:
    """The names and numbers of a text that are in none of the raw steps, nor in the question."""
    known = {*_NO_NAMES, *map(_plain, _NAME_OR_NUMBER.findall(" ".join([question, *map(FORMS["raw"], entries)])))}
    found = (own for own in _NAME_OR_NUMBER.findall(text) if own[0].isupper() or own[0].isdigit())
    return tuple(dict.fromkeys(own for own in found if _plain(own) not in known))


def _plain(word: str) -> str:
    return "".join(words(word))
