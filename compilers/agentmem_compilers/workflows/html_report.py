"""An evaluation as one HTML page that needs no script, font or other file."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from importlib.resources import files
from typing import Any

from jinja2 import Environment, StrictUndefined

Table = tuple[Sequence[str], Sequence[Sequence[str]]]

_MEANINGS = {
    "none": "The model answers with no memory.",
    "text": "The same knowledge is put in the prompt as plain text: a skill's whole source, the best passages, "
    "the recalled facts, or every guideline.",
    "memory": "The model answers with the memory under test.",
    "wrong": "The model gets a memory that should not help: another skill, unrelated content, or a decoy. "
    "If this scores as well as memory, the gain does not come from what the memory holds.",
    "single": "One agent answers in place of the team, with the same memories.",
    "no steps": "The same team answers without its latent steps, in which agents think in vectors instead of words. "
    "If this scores as well as memory, those steps add nothing.",
    "no adapter": "Facts come only as text from the ledger, without the adapter that was trained on them.",
    "rag": "The best passages of the documents are put in the prompt as text.",
    "passage": "Only the one best passage is put in the prompt as text.",
    "sentence": "The sentence that best matches the question is put in the prompt, cut to the soft tokens' length.",
    "soft": "The nearest passages are compressed into a few soft tokens, which are vectors in place of text.",
    "hybrid": "A trained chooser picks soft, passage or rag for each question. "
    "With no chooser, the model gets both soft tokens and passages.",
    "full": "Every passage that the question may see is put in the prompt as text.",
    "oracle": "For each question, the shortest prompt that passed is taken from soft, passage and rag. "
    "This looks at the right answers, so it is an upper bound and not a usable method.",
}
_ROMEM_MEANINGS = {
    "none": "The reader gets the question alone.",
    "text": "The reader gets all of the writer's steps, as they were written.",
    "memory": "The reader gets the context that the operators under test made for it from the writer's steps.",
    "wrong": "The reader gets the context that was made for another task.",
    "chain of thought": "The reader gets all of the steps, and is asked to think step by step.",
    "self-ask": "The reader gets all of the steps, and is asked to pose and answer follow-up questions.",
    "top-k": "The reader gets only the two steps that are nearest to the question.",
    "best fixed format": "Every reader gets the steps in one fixed format: the one that scored best on these tasks.",
    "no profile": "The same operators run without knowing which model writes or reads.",
    "no write operator": "The same operators run, but the steps are stored as they were written, not as notes.",
}


@dataclass(frozen=True)
class ScoredReply:
    """One condition's reply. `result` is a word such as "passed", or a score."""

    condition: str
    result: str
    text: str


@dataclass(frozen=True)
class AnsweredQuestion:
    """A question as the page lists it, with every condition's reply."""

    id: str
    text: str
    expected: str
    replies: Sequence[ScoredReply]


def html_page(
    summary: Mapping[str, Any],
    failed_gates: Sequence[str],
    tables: Sequence[Table],
    changes: Mapping[str, Sequence[Sequence[str]]],
    *,
    subject: Mapping[str, str] | None = None,
    answered: Sequence[AnsweredQuestion] = (),
) -> str:
    """Render the page from the summary of an `Evaluation` or of a `RomemEvaluation`.

    `changes` has, under each title, rows of the question, its answers, and the replies without and with memory.
    `subject` maps a label, such as "Model", to what was evaluated. `answered` lists the questions with their replies.
    """
    source = files(__package__).joinpath("report.html.jinja").read_text("utf-8")
    template = Environment(autoescape=True, undefined=StrictUndefined, trim_blocks=True).from_string(source)
    is_romem = "best_fixed" in summary  # RoMem's conditions have the usual names, but mean other things.
    page = template.render(
        summary,
        subject=subject or {},
        gates=failed_gates,
        tables=tables,
        changes=changes,
        answered=answered,
        is_romem=is_romem,
        meanings=_ROMEM_MEANINGS if is_romem else _MEANINGS,
        most_tokens=max(1, *(figures["tokens"] for figures in summary["conditions"].values())),
    )
    return encodable(page)


def encodable(text: str) -> str:
    """Replace lone surrogates, which a path that is not UTF-8 has, and which could not be written to a file."""
    return text.encode(errors="replace").decode()
