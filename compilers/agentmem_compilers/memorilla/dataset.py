"""The training dataset: each question's vector, the documents that it reads, and the tokens of its answer."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from agentmem_compilers.memorilla.examples import Example
from agentmem_compilers.memorilla.shape import LAYOUTS, Usage
from agentmem_compilers.models.llm.decoder import Decoder, Prompt
from agentmem_compilers.models.request import Request
from agentmem_compilers.models.retriever import Retriever
from agentmem_compilers.progress import Note, Progress, Step
from agentmem_stores.artifact import Array
from agentmem_stores.collection.reading import Collection
from agentmem_stores.collection.records import Passage, View
from agentmem_stores.errors import InputError
from agentmem_stores.sources.questions import Question

MAX_TRAINING_DOCUMENTS = 512
_QUESTION_BATCH = 256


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
class Dataset:
    examples: list[EncodedExample]
    table: Tensor  # [distinct documents, W]

    def inputs(
        self, batch: Sequence[EncodedExample], max_documents: int | None = None
    ) -> tuple[Tensor, Tensor, Tensor]:
        """The module's documents, questions and padding, with at most `max_documents` for each question."""
        rows = pad_sequence([example.documents[:max_documents] for example in batch], True, -1).to(
            self.table.device
        )  # [B, N]
        questions = torch.stack([example.question for example in batch]).to(self.table.device)
        return self.table[rows.clamp(min=0)], questions, rows < 0


def prepare_dataset(
    examples: Sequence[Example], retriever: Retriever, usage: Usage, slots: int, answer_tokens: int
) -> Dataset:
    decoder, store, progress = retriever.runtime.decoder, retriever.collection, retriever.runtime.progress
    max_documents = min(usage.shortlist or MAX_TRAINING_DOCUMENTS, MAX_TRAINING_DOCUMENTS)
    placeholders = torch.empty(slots, 0)
    rows: dict[str, int] = {}
    table, encoded, cut_count = [], [], 0
    progress(Step("finding each question's documents", 0, len(examples)))
    for start in range(0, len(examples), _QUESTION_BATCH):
        batch = examples[start : start + _QUESTION_BATCH]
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
                cut_count += was_cut and example.kind != "restated"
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
    return Dataset(encoded, torch.from_numpy(np.concatenate(table)).to(decoder.device))


def report_cut_answers(count: int, answer_tokens: int, progress: Progress) -> None:
    if count:
        progress(Note(f"{count} answer(s) were cut at --answer-tokens {answer_tokens} or the context", warning=True))


def gold_passages(example: Example, question: Array, store: Collection) -> list[Passage]:
    """One chunk of each document that the question names: the nearest, preferring those that contain the answer."""
    if example.passage:
        return store.passages([example.passage.key])
    gold, answer = [], example.question.answers[0].casefold()
    for id in example.question.doc_ids:
        if chunks := store.passages_of([id]):
            scores = store.vectors(chunks) @ question + [2 * (answer in chunk.text.casefold()) for chunk in chunks]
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
