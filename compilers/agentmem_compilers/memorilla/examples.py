"""What a module trains on: the user's questions, or ones made from the documents, and those as tensors."""

import random
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from agentmem_compilers.memorilla.module_file import LAYOUTS, ModuleUse
from agentmem_compilers.memorilla.options import ModuleRecipe
from agentmem_compilers.memorilla.passages import split_sentences
from agentmem_compilers.metrics import contains_answer, words
from agentmem_compilers.models.generator import Decoding, TextGenerator, write_cached
from agentmem_compilers.models.llm.decoder import Decoder, Prompt
from agentmem_compilers.models.request import Request
from agentmem_compilers.models.retriever import Retriever
from agentmem_compilers.progress import Note, Progress, Step
from agentmem_stores.artifact import Array
from agentmem_stores.collection.reading import Collection
from agentmem_stores.collection.records import Passage, View
from agentmem_stores.errors import InputError
from agentmem_stores.sources.messages import Message
from agentmem_stores.sources.questions import Question

QUESTION_BATCH = 256
_MAX_TRAINING_DOCUMENTS = 512
_HELD_OUT_SHARE = 0.2
_PASSAGES_PER_WRITTEN_QUESTION = 16  # writing a question is slow, so most passages get only blanks
_MIN_PASSAGES = 64
_BLANKS_PER_PASSAGE = 2
_WRITTEN_TOKENS = 40
_SENTENCE_CHARACTERS = 400
_NAME_OR_NUMBER = re.compile(r"(?<=[^\s.:] )(?:[A-Z]\w+(?: (?:of )?[A-Z]\w+)*|\d(?:[\d,.:]*\d)?)\b")
_QUESTION_SYSTEM = "Write one question that the sentence answers, then the answer in a few of the sentence's own words."
_QUESTION_SHOTS = (
    ("The north gate of the depot closes at 6 pm.", "When does the north gate of the depot close?", "6 pm"),
    ("Lake Orvel is located in Peru.", "Which country is Lake Orvel located in?", "Peru"),
    ("The kettle's handle is made of walnut.", "What is the kettle's handle made of?", "walnut"),
)


@dataclass(frozen=True)
class ModuleExample:
    """The model learns to reply with the question's first answer. `passage` contains that answer, if it is known.

    `kind` is "given" (by the user), "written" (by the model), "blank" (a cloze question) or "restated" (the reply
    repeats the passage).
    """

    question: Question
    kind: str = "given"
    passage: Passage | None = None


@dataclass(frozen=True)
class ExampleSet:
    training: list[ModuleExample]
    held_out: list[Question]


def given_examples(questions: Sequence[Question], recipe: ModuleRecipe, *, trains: bool) -> ExampleSet:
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
    groups_to_train_on = 1 if trains else 0
    while len(held_out) < held_out_count and len(remaining) > groups_to_train_on:
        held_out += remaining.pop()
    return ExampleSet(
        [ModuleExample(question) for group in remaining for question in group], held_out[: recipe.held_out]
    )


def synthetic_examples(
    store: Collection, view: View, generator: TextGenerator, recipe: ModuleRecipe, progress: Progress, *, trains: bool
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
    passages: Sequence[Passage], store: Collection, generator: TextGenerator, recipe: ModuleRecipe, progress: Progress
) -> dict[int, list[ModuleExample]]:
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
    written: dict[int, list[ModuleExample]] = {}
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


def _cloze_examples(passage: Passage, rng: random.Random) -> Iterator[ModuleExample]:
    """Replace a name or a number by "what". If the passage has none, replace a sentence's last long word."""
    sentences = _sentences(passage)
    spans = [(sentence, span) for sentence in sentences for span in _NAME_OR_NUMBER.finditer(sentence)]
    spans = spans or [
        (sentence, span) for sentence in sentences for span in list(re.finditer(r"(?<= )\w{4,}", sentence))[-1:]
    ]
    for sentence, span in rng.sample(spans, min(_BLANKS_PER_PASSAGE, len(spans))):
        question = f"{sentence[: span.start()]}what{sentence[span.end() :]}".rstrip(".!?") + "?"
        yield _example(passage, "blank", question, span[0])


def _restating_example(passage: Passage) -> ModuleExample:
    return _example(passage, "restated", "Restate the passage.", passage.text)


def _sentences(passage: Passage) -> list[str]:
    sentences = [sentence[:_SENTENCE_CHARACTERS] for sentence in split_sentences(passage.text)]
    return [sentence for sentence in sentences if len(sentence.split()) > 3] or sentences


def _example(passage: Passage, kind: str, question: str, answer: str) -> ModuleExample:
    labelled = replace(
        Question.of(question, passage.id), answers=(answer,), doc_ids=(passage.id,), scope=passage.scope or None
    )
    return ModuleExample(labelled, kind, passage)


@dataclass(frozen=True)
class EncodedExample:
    """`documents` are rows of the dataset's table, gold ones first. `prompt` has placeholders for soft tokens."""

    kind: str
    question: Tensor  # [W]
    documents: Tensor  # [N]
    prompt: Prompt
    reply: list[int]
    answer_in_sentence: list[int]  # the answer's tokens after a space, which are the warm start's targets
    sources: frozenset[str] = frozenset()  # the ids of the documents


@dataclass(frozen=True)
class EncodedExamples:
    examples: list[EncodedExample]
    table: Tensor  # [distinct documents, W]

    def inputs(
        self, batch: Sequence[EncodedExample], max_documents: int | None = None
    ) -> tuple[Tensor, Tensor, Tensor]:
        """The module's documents, questions and padding, with at most `max_documents` for each question."""
        documents = [example.documents[:max_documents] for example in batch]
        rows = pad_sequence(documents, batch_first=True, padding_value=-1).to(self.table.device)  # [B, N]
        questions = torch.stack([example.question for example in batch]).to(self.table.device)
        return self.table[rows.clamp(min=0)], questions, rows < 0


def prepare_dataset(
    examples: Sequence[ModuleExample], retriever: Retriever, usage: ModuleUse, slots: int, answer_tokens: int
) -> EncodedExamples:
    """Find each question's documents, as answering will, and add the gold ones that the search missed."""
    decoder, store, progress = retriever.runtime.decoder, retriever.collection, retriever.runtime.progress
    max_documents = min(usage.shortlist or _MAX_TRAINING_DOCUMENTS, _MAX_TRAINING_DOCUMENTS)
    placeholders = torch.empty(slots, 0)
    rows: dict[str, int] = {}
    table, encoded, cut_count = [], [], 0
    progress(Step("finding each question's documents", 0, len(examples)))
    for start in range(0, len(examples), QUESTION_BATCH):
        batch = examples[start : start + QUESTION_BATCH]
        questions = retriever.embed([example.question.text for example in batch], prompted=usage.query_prompted)
        with store.reading():
            shortlists = retriever.nearest(
                questions, max_documents, [View(example.question.scope) for example in batch]
            )
            for example, question, shortlist in zip(batch, questions, shortlists, strict=True):
                found = gold_passages(example, question, store) + ([] if example.kind == "restated" else shortlist)
                if not (passages := list({passage.hash: passage for passage in found}.values())[:max_documents]):
                    raise InputError(f"question {example.question.id} has no documents left in {store.path}")
                if unseen := [passage for passage in passages if passage.hash not in rows]:
                    rows |= {passage.hash: row for row, passage in enumerate(unseen, len(rows))}
                    table.append(store.vectors(unseen))
                request = Request.of(example.question.messages)
                request = replace(request, soft_tokens=(placeholders,), soft_frame=LAYOUTS[usage.layout])
                prompt, reply, was_cut = prompt_and_reply(decoder, request, example.question, answer_tokens)
                if was_cut and example.kind != "restated":
                    cut_count += 1
                documents = torch.tensor([rows[passage.hash] for passage in passages])
                answer_in_sentence = decoder.chat.encode_text(" " + example.question.answers[0])[:slots]
                sources = frozenset([*example.question.doc_ids, *(passage.id for passage in found)])
                encoded.append(
                    EncodedExample(
                        example.kind, torch.from_numpy(question), documents, prompt, reply, answer_in_sentence, sources
                    )
                )
        progress(Step("finding each question's documents", len(encoded), len(examples)))
    report_cut_answers(cut_count, answer_tokens, progress)
    return EncodedExamples(encoded, torch.from_numpy(np.concatenate(table)).to(decoder.device))


def report_cut_answers(count: int, answer_tokens: int, progress: Progress) -> None:
    if count:
        progress(Note(f"{count} answer(s) were cut at --answer-tokens {answer_tokens} or the context", warning=True))


def gold_passages(example: ModuleExample, question: Array, store: Collection) -> list[Passage]:
    """One chunk of each document that the question names: the nearest, preferring those that contain the answer."""
    if example.passage:
        return store.passages([example.passage.key])
    gold, answer = [], example.question.answers[0].casefold()
    for id in example.question.doc_ids:
        if chunks := store.passages_of([id]):
            bonuses = [2 if answer in chunk.text.casefold() else 0 for chunk in chunks]  # no two cosines differ by more
            scores = store.vectors(chunks) @ question + bonuses
            gold.append(chunks[int(scores.argmax())])
    return gold


def prompt_and_reply(
    decoder: Decoder, request: Request, question: Question, max_tokens: int
) -> tuple[Prompt, list[int], bool]:
    """Also returns whether the reply was cut.

    A reply that was cut gets no end-of-turn token, which would teach the model to stop there.
    """
    try:
        prompt = decoder.prompt(request)
    except InputError as error:
        raise InputError(f"question {question.id}: {error}") from error
    reply, limit = decoder.chat.encode_text(question.answers[0]), min(max_tokens, decoder.context - len(prompt.tokens))
    return prompt, (reply + decoder.end_of_turn)[: limit + 1], len(reply) > limit
