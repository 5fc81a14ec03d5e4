"""What a module trains on: the user's questions, or ones made from the documents."""

import random
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from agentmem_compilers.memorilla.settings import ModuleSettings, Recipe
from agentmem_compilers.metrics import contains_answer, words
from agentmem_compilers.models.generator import Decoding, TextGenerator, write_cached
from agentmem_compilers.models.request import Request
from agentmem_compilers.progress import Note, Progress, Step, report_skipped
from agentmem_stores.collection.reading import Collection
from agentmem_stores.collection.records import Passage, View
from agentmem_stores.errors import InputError
from agentmem_stores.sources.fields import Fields
from agentmem_stores.sources.messages import Message
from agentmem_stores.sources.questions import QUESTION, Question
from agentmem_stores.sources.records import Records, read_records

_HELD_OUT_SHARE = 0.2
_PASSAGES_PER_WRITTEN_QUESTION, _MIN_PASSAGES, _BLANKS_PER_PASSAGE = 16, 64, 2
_WRITTEN_TOKENS, _SENTENCE_CHARACTERS = 40, 400
SENTENCE_END = re.compile(r"(?<=[^\W\dA-Z]{2}[.!?])\s+|(?<=\d[.!?])\s+|(?<=\u3002)|\n+")
_NAME_OR_NUMBER = re.compile(r"(?<=[^\s.:] )(?:[A-Z]\w+(?: (?:of )?[A-Z]\w+)*|\d(?:[\d,.:]*\d)?)\b")
_QUESTION_SYSTEM = "Write one question that the sentence answers, then the answer in a few of the sentence's own words."
_QUESTION_SHOTS = (
    ("The north gate of the depot closes at 6 pm.", "When does the north gate of the depot close?", "6 pm"),
    ("Lake Orvel is located in Peru.", "Which country is Lake Orvel located in?", "Peru"),
    ("The kettle's handle is made of walnut.", "What is the kettle's handle made of?", "walnut"),
)


@dataclass(frozen=True)
class Example:
    """The model learns to reply with the question's first answer. `passage` contains that answer, if it is known.

    `kind` is "given" (by the user), "written" (by the model), "blank" (a cloze question) or "restated" (the reply
    repeats the passage).
    """

    question: Question
    kind: str = "given"
    passage: Passage | None = None


@dataclass(frozen=True)
class ExampleSet:
    training: list[Example]
    held_out: list[Question]


def read_qa(settings: ModuleSettings, store: Collection, progress: Progress) -> Records[Question]:
    """Read the questions of --qa. A question that names documents of a scope gets that scope."""

    def checked(fields: Fields, number: int) -> Question:
        question = QUESTION.build(fields, number)
        if not (answers := question.answers or tuple(filter(None, [str(question.extra.get("reference") or "")]))):
            raise fields.error("answers", "(or answer) is missing, so there is nothing to train on")
        scopes = {question.scope or ""}
        for id in question.doc_ids:
            if (record := store.record(id)) is None:
                raise fields.error("doc_ids", f"names {id!r}, which {store.path} does not have")
            scopes.add(record.scope)
        if len(scopes := scopes - {""}) > 1:
            raise fields.error("doc_ids", f"mixes the scopes {' and '.join(sorted(scopes))}")
        scope = next(iter(scopes), None)
        if not question.doc_ids and not store.count(View(scope)):
            raise fields.error("scope", f"is needed, and must be one that {store.path} has")
        return replace(question, answers=answers, scope=scope)

    assert settings.qa is not None
    kind = replace(QUESTION, build=checked)
    records = read_records(settings.qa, kind, encoding=settings.encoding, skip_bad=settings.skip_bad)
    report_skipped(records, progress)
    return records


def given_examples(questions: Sequence[Question], recipe: Recipe, *, trains: bool) -> ExampleSet:
    """Split the user's questions by document, so that held-out questions are about documents not trained on."""
    by_document = len({question.doc_ids[:1] for question in questions}) > 1
    groups: dict[str, list[Question]] = {}
    for question in questions:
        key = question.doc_ids[0] if question.doc_ids and by_document else question.text
        groups.setdefault(key, []).append(question)
    if trains and len(groups) < 2:
        raise InputError("--qa needs at least two different questions: one to train on and one to measure on")
    remaining = list(groups.values())
    random.Random(recipe.seed).shuffle(remaining)
    held_out_count = min(recipe.held_out, len(questions) * (_HELD_OUT_SHARE if trains else 1))
    held_out: list[Question] = []
    while len(held_out) < held_out_count and len(remaining) > trains:
        held_out += remaining.pop()
    return ExampleSet([Example(question) for group in remaining for question in group], held_out[: recipe.held_out])


def synthetic_examples(
    store: Collection, view: View, generator: TextGenerator, recipe: Recipe, progress: Progress, *, trains: bool
) -> ExampleSet:
    """Make cloze questions and a restating example from each passage. For some, the model also writes a question."""
    keys, rng = store.keys(view), random.Random(recipe.seed)
    max_passages = (
        max(_MIN_PASSAGES, recipe.written_questions * _PASSAGES_PER_WRITTEN_QUESTION) if trains else recipe.held_out
    )
    sampled = store.passages(rng.sample(keys, min(max_passages, len(keys))))
    passages = list({passage.hash: passage for passage in sampled}.values())
    if trains and len(passages) < 2:
        raise InputError(f"{store.path} has one passage; a module needs one to train on and one to measure on")
    if trains and len(keys) > max_passages:
        progress(
            Note(f"training on {max_passages:,} of {len(keys):,} passages; a higher --written-questions takes more")
        )
    held_out_count = max(1, min(recipe.held_out, int(len(passages) * _HELD_OUT_SHARE))) if trains else len(passages)
    written = _generated_examples(passages[: recipe.written_questions], store, generator, recipe, progress)
    by_passage = [
        [*written.get(passage.key, ()), *_cloze_examples(passage, rng), _restating_example(passage)]
        for passage in passages
    ]
    return ExampleSet(
        [example for examples in by_passage[held_out_count:] for example in examples],
        [examples[0].question for examples in by_passage[:held_out_count]],
    )


def _generated_examples(
    passages: Sequence[Passage], store: Collection, generator: TextGenerator, recipe: Recipe, progress: Progress
) -> dict[int, list[Example]]:
    """Have the model write a question on a sentence of each passage. The result is keyed by passage.

    A question is kept only if its answer is in the sentence, and not in the question.
    """
    shots = tuple(
        turn
        for sentence, question, answer in _QUESTION_SHOTS
        for turn in (Message("user", sentence), Message("assistant", f"Question: {question}\nAnswer: {answer}"))
    )
    sentences = [random.Random(f"{recipe.seed}{passage.hash}").choice(_sentences(passage)) for passage in passages]
    requests = [Request((*shots, Message("user", sentence)), _QUESTION_SYSTEM) for sentence in sentences]
    decoding = Decoding(_WRITTEN_TOKENS, batch_size=min(4 * recipe.batch_size, 4096))
    written: dict[int, list[Example]] = {}
    progress(Step("writing questions", 0, len(requests)))
    for row, reply in enumerate(write_cached(generator, requests, decoding, store.cache)):
        if parts := re.match(r"Question: *(.+\?)\s*Answer: *(.+?)\.?$", reply.text, re.MULTILINE):
            question, answer = parts.groups()
            if words(answer) and contains_answer(sentences[row], [answer]) and not contains_answer(question, [answer]):
                written[passages[row].key] = [_example(passages[row], "written", question, answer)]
        progress(Step("writing questions", row + 1, len(requests)))
    if requests:
        progress(Note(f"{len(written)} of {len(requests)} written questions have their answer in the text"))
    return written


def _cloze_examples(passage: Passage, rng: random.Random) -> Iterator[Example]:
    """Replace a name or a number by "what". If the passage has none, replace a sentence's last long word."""
    sentences = _sentences(passage)
    spans = [(sentence, span) for sentence in sentences for span in _NAME_OR_NUMBER.finditer(sentence)]
    spans = spans or [
        (sentence, span) for sentence in sentences for span in list(re.finditer(r"(?<= )\w{4,}", sentence))[-1:]
    ]
    for sentence, span in rng.sample(spans, min(_BLANKS_PER_PASSAGE, len(spans))):
        question = f"{sentence[: span.start()]}what{sentence[span.end() :]}".rstrip(".!?") + "?"
        yield _example(passage, "blank", question, span[0])


def _restating_example(passage: Passage) -> Example:
    return _example(passage, "restated", "Restate the passage.", passage.text)


def split_sentences(text: str) -> list[str]:
    return [part.strip() for part in SENTENCE_END.split(text) if part.strip()]


def _sentences(passage: Passage) -> list[str]:
    sentences = [sentence[:_SENTENCE_CHARACTERS] for sentence in split_sentences(passage.text)]
    return [sentence for sentence in sentences if len(sentence.split()) > 3] or sentences


def _example(passage: Passage, kind: str, question: str, answer: str) -> Example:
    labelled = replace(
        Question.of(question, passage.id), answers=(answer,), doc_ids=(passage.id,), scope=passage.scope or None
    )
    return Example(labelled, kind, passage)
