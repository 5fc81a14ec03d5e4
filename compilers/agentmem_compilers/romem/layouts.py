"""The ways to lay entries out for a reader, and checking a text against the steps that it came from."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from agentmem_compilers.metrics import words
from agentmem_stores.bank import Entry

_SENTENCE_END = re.compile(r"(?<=[^\W\dA-Z]{2}[.!?])\s+(?![a-z])|(?<=[\d)\"][.!?])\s+(?![a-z])|(?<=\u3002)|\n+")
_NAME_OR_NUMBER = re.compile(r"\d+(?:[.,]\d+)*\w*|[^\W\d_]+")
_LONGEST_SENTENCE = 400
# These are capitalised without being names: our labels, and words that often start a sentence.
_IGNORED_WORDS = frozenset(
    words("Q A Question Answer The An It He She They This That There In On At His Her Its I We Yes No")
)


def sentences_of(text: str) -> list[str]:
    return [sentence.strip()[:_LONGEST_SENTENCE] for sentence in _SENTENCE_END.split(text) if sentence.strip()]


def evidence(entry: Entry) -> str:
    """The observation's sentence that shares the most words with the action and, at half weight, the question."""
    action_words, question_words = set(words(entry.action)), set(words(entry.question))

    def overlap(sentence: str) -> float:
        sentence_words = set(words(sentence))
        with_action = len(sentence_words & action_words) / max(1, len(action_words))
        with_question = len(sentence_words & question_words) / max(1, len(question_words))
        return 2 * with_action + with_question

    return max(sentences_of(entry.observation), key=overlap, default="")


def exchange(entry: Entry) -> str:
    return " ".join((f"Q: {entry.question} A: {entry.action}" if entry.question else entry.action).split())


def quoted(observed: str) -> str:
    """Mark each line that starts with our own label, so that what a model only saw cannot pass for a step's answer."""
    return "".join(f"> {line}" if line.lstrip().startswith("Q:") else line for line in observed.splitlines(True))


def _table_row(entry: Entry) -> str:
    question, action = (" ".join(cell.replace("|", r"\|").split()) for cell in (entry.question, entry.action))
    return f"| {question} | {action} |"


FORMS: dict[str, Callable[[Entry], str]] = {
    "raw": lambda entry: f"{quoted(entry.observation)}\n{exchange(entry)}".strip(),
    "observations": lambda entry: entry.observation,
    "evidence": evidence,
    "answers": exchange,
    "evidence and answers": lambda entry: f"{quoted(evidence(entry))} {exchange(entry)}".strip(),
    "table": _table_row,
    "notes": lambda entry: entry.note,
}
"""How each form writes one entry."""
NOTES = "notes"
REWRITTEN = "rewritten"
"""Not in `FORMS`: the read operator writes the whole context itself."""
FIXED = tuple(form for form in FORMS if form != NOTES)
"""The forms that code makes from the raw steps, with no operator."""
NOTE_SEEDS = ("evidence and answers", "answers", "evidence")
"""The forms that are short enough to be the write adapter's targets. Until it is trained, notes take the first."""


@dataclass(frozen=True)
class ContextLayout:
    form: str
    newest_first: bool = False

    def __str__(self) -> str:
        return f"{self.form}, newest first" if self.newest_first else self.form

    def context(self, entries: Sequence[Entry]) -> str:
        lines = [FORMS[self.form](entry) for entry in (entries[::-1] if self.newest_first else entries)]
        header = ["| Question | Answer |", "|---|---|"] if self.form == "table" else []
        return "\n".join(header + [line for line in lines if line])


# Stored operators score layouts by index, so a new one goes at the end.
LAYOUTS = (*(ContextLayout(form, order) for form in FORMS for order in (False, True)), ContextLayout(REWRITTEN))
RAW = LAYOUTS[0]


def invented(text: str, entries: Sequence[Entry], question: str = "") -> tuple[str, ...]:
    """The names and numbers of a text that are in none of the raw steps, nor in the question."""
    source = " ".join([question, *map(FORMS["raw"], entries)])
    known = _IGNORED_WORDS | {_normalised(word) for word in _NAME_OR_NUMBER.findall(source)}
    found = (word for word in _NAME_OR_NUMBER.findall(text) if word[0].isupper() or word[0].isdigit())
    return tuple(dict.fromkeys(word for word in found if _normalised(word) not in known))


def _normalised(word: str) -> str:
    return "".join(words(word))
