"""Examples as tensors: each question's vector, the documents that it reads, and the tokens of its answer."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from agentmem_compilers.memorilla.examples import Example
from agentmem_compilers.memorilla.shape import LAYOUTS, Usage
from agentmem_compilers.models.decoder import Decoder, Prompt
from agentmem_compilers.models.memory import Request
from agentmem_compilers.models.retriever import Retriever
from agentmem_compilers.progress import Note, Step
from agentmem_stores.artifact import Array
from agentmem_stores.collection.reading import Collection
from agentmem_stores.collection.records import Passage, View
from agentmem_stores.errors import InputError
from agentmem_stores.sources.questions import Question

MAX_TRAINING_DOCUMENTS = 512
_QUESTIONS_A_PASS = 256


@dataclass(frozen=True)
class Lesson:
    """`documents` are rows of the course's table, the right ones first. `prompt` has placeholders for soft tokens."""

    kind: str
    question: Tensor  # [W]
    documents: Tensor  # [N]
    prompt: Prompt
    reply: list[int]
    gist: list[int]  # the answer as it is spelled inside a sentence


@dataclass(frozen=True)
class Course:
    lessons: list[Lesson]
    table: Tensor  # [distinct documents, W]

    def inputs(self, lessons: Sequence[Lesson], most: int | None = None) -> tuple[Tensor, Tensor, Tensor]:
        """The module's arguments, with at most `most` documents a question."""
        rows = pad_sequence([lesson.documents[:most] for lesson in lessons], True, -1).to(self.table.device)  # [B, N]
        questions = torch.stack([lesson.question for lesson in lessons]).to(self.table.device)
        return self.table[rows.clamp(min=0)], questions, rows < 0


def prepare_course(
    examples: Sequence[Example], retriever: Retriever, usage: Usage, slots: int, answer_tokens: int
) -> Course:
    decoder, store, progress = retriever.runtime.decoder, retriever.collection, retriever.runtime.progress
    count = min(usage.shortlist or MAX_TRAINING_DOCUMENTS, MAX_TRAINING_DOCUMENTS)
    placeholders = torch.empty(slots, 0)
    rows: dict[str, int] = {}
    table, lessons, cut = [], [], 0
    progress(Step("finding each question's documents", 0, len(examples)))
    for start in range(0, len(examples), _QUESTIONS_A_PASS):
        batch = examples[start : start + _QUESTIONS_A_PASS]
        questions = retriever.embed([example.question.text for example in batch], prompted=usage.query_prompted)
        with store.reading():
            shortlists = retriever.nearest(questions, count, [View(example.question.scope) for example in batch])
            for example, question, shortlist in zip(batch, questions, shortlists, strict=True):
                found = _right_passages(example, question, store) + ([] if example.kind == "restated" else shortlist)
                if not (passages := list({passage.hash: passage for passage in found}.values())[:count]):
                    raise InputError(f"question {example.question.id} has no documents left in {store.path}")
                if new := [passage for passage in passages if passage.hash not in rows]:
                    rows |= {passage.hash: row for row, passage in enumerate(new, len(rows))}
                    table.append(store.vectors(new))
                request = Request.of(example.question.messages)
                request = replace(request, soft_tokens=(placeholders,), soft_frame=LAYOUTS[usage.layout])
                prompt, reply, was_cut = _prompt_and_reply(decoder, request, example.question, answer_tokens)
                cut += was_cut and example.kind != "restated"
                documents = torch.tensor([rows[passage.hash] for passage in passages])
                gist = decoder.chat.encode_text(" " + example.question.answers[0])[:slots]
                lessons.append(Lesson(example.kind, torch.from_numpy(question), documents, prompt, reply, gist))
        progress(Step("finding each question's documents", len(lessons), len(examples)))
    if cut:
        progress(Note(f"{cut} answer(s) were cut at --answer-tokens {answer_tokens} or the context", warning=True))
    return Course(lessons, torch.from_numpy(np.concatenate(table)).to(decoder.device))


def _right_passages(example: Example, question: Array, store: Collection) -> list[Passage]:
    """Of each document that the question names, the chunk nearest to it; one that has the answer comes first."""
    if example.passage:
        return store.passages([example.passage.key])
    right, answer = [], example.question.answers[0].casefold()
    for id in example.question.doc_ids:
        if chunks := store.passages_of([id]):
            merits = store.vectors(chunks) @ question + [2 * (answer in chunk.text.casefold()) for chunk in chunks]
            right.append(chunks[int(merits.argmax())])
    return right


def _prompt_and_reply(
    decoder: Decoder, request: Request, question: Question, most: int
) -> tuple[Prompt, list[int], bool]:
    """A reply that was cut gets no end-of-turn token, which would teach the model to stop there."""
    try:
        prompt = decoder.prompt(request)
    except InputError as error:
        raise InputError(f"question {question.id}: {error}") from error
    reply, room = decoder.chat.encode_text(question.answers[0]), min(most, decoder.context - len(prompt.tokens))
    return prompt, (reply + decoder.end_of_turn)[: room + 1], len(reply) > room
