"""The selector's dataset: each question's passages as tokens, and where its answer stands in them."""

import random
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch

from agentmem_compilers.memorilla.dataset import gold_passages, prompt_and_reply, report_cut_answers
from agentmem_compilers.memorilla.examples import Example
from agentmem_compilers.memorilla.shape import Usage
from agentmem_compilers.memorilla.tokens.rows import Row, tokens_of
from agentmem_compilers.models.llm.decoder import Decoder, Prompt
from agentmem_compilers.models.request import Request
from agentmem_compilers.models.retriever import Retriever
from agentmem_compilers.progress import Step
from agentmem_stores.collection.reading import Hit
from agentmem_stores.collection.records import Passage, View
from agentmem_stores.errors import InputError
from agentmem_stores.sources.questions import Question

_QUESTION_BATCH, _LABEL = 256, "finding each question's passages"
_KEPT_CLOZE_WORDS = 10


@dataclass(frozen=True)
class SpanExample:
    """`answer` has the positions of the answer's tokens in the row. It is empty if no passage spells the answer out."""

    row: Row
    answer: list[int]
    prompt: Prompt
    reply: list[int]
    sources: frozenset[str] = frozenset()  # the ids of the documents


def prepare_spans(
    examples: Sequence[Example], retriever: Retriever, usage: Usage, slots: int, answer_tokens: int
) -> list[SpanExample]:
    """Search each question's passages as answering will, and find its answer in them."""
    decoder, store, progress = retriever.runtime.decoder, retriever.collection, retriever.runtime.progress
    examples, prepared, cut_count = [*map(_reworded, examples)], list[SpanExample](), 0
    progress(Step(_LABEL, 0, len(examples)))
    for start in range(0, len(examples), _QUESTION_BATCH):
        batch = examples[start : start + _QUESTION_BATCH]
        texts, views = [e.question.text for e in batch], [View(e.question.scope) for e in batch]
        vectors = retriever.embed(texts)
        with store.reading():
            found = retriever.search(texts, usage.shortlist, views, vectors=vectors)
            golds = [gold_passages(example, vector, store)[:1] for example, vector in zip(batch, vectors, strict=True)]
        for question, hits, gold in zip((example.question for example in batch), found, golds, strict=True):
            if not hits:
                raise InputError(f"question {question.id} has no documents left in {store.path}")
            request = replace(Request.of(question.messages), soft_tokens=(torch.empty(slots, 0),), soft_as_context=True)
            prompt, reply, was_cut = prompt_and_reply(decoder, request, question, answer_tokens)
            cut_count += was_cut
            sources = frozenset([*question.doc_ids, *(hit.passage.id for hit in hits)])
            prepared.append(SpanExample(*_row_and_answer(decoder, question, hits, gold), prompt, reply, sources))
        progress(Step(_LABEL, len(prepared), len(examples)))
    report_cut_answers(cut_count, answer_tokens, progress)
    if not any(example.answer for example in prepared):
        raise InputError("--variant tokens learns from answers that stand in their passages, and none does; drop it")
    return prepared


def _reworded(example: Example) -> Example:
    """Make a cloze question more like a real one: it starts with "What", and keeps only some of its words."""
    if example.kind != "blank":
        return example
    question = example.question
    words = [word for word in question.text.rstrip("?").split() if word != "what"]
    kept = sorted(random.Random(question.text).sample(range(len(words)), min(_KEPT_CLOZE_WORDS, len(words) * 2 // 3)))
    text = " ".join(["What", *(words[index] for index in kept)]) + "?"
    return replace(example, question=replace(question, messages=(replace(question.messages[-1], content=text),)))


def _row_and_answer(
    decoder: Decoder, question: Question, hits: Sequence[Hit], gold: Sequence[Passage]
) -> tuple[Row, list[int]]:
    """If the search missed the gold passage, that takes the last hit's place."""
    passages, gold_hashes = [hit.passage for hit in hits], {passage.hash for passage in gold}
    if gold and gold_hashes.isdisjoint(passage.hash for passage in passages):
        passages[-1] = gold[0]
    texts, searched = [p.text for p in passages], [not gold or p.hash in gold_hashes for p in passages]
    row = Row.of(decoder, question.text, texts, [hit.score for hit in hits])
    return row, answer_positions(decoder, row, texts, searched, question.answers[0])


def answer_positions(
    decoder: Decoder, row: Row, texts: Sequence[str], searched: Sequence[bool], answer: str
) -> list[int]:
    """The positions in `row` of each place where the answer stands, within the `searched` ones of its `texts`."""
    pattern = re.compile(rf"(?<![a-z0-9]){re.escape(answer)}(?![a-z0-9])", re.IGNORECASE)
    positions, offset = list[int](), 0
    for text, length, is_searched in zip(texts, row.lengths, searched, strict=True):
        for match in pattern.finditer(text) if is_searched else ():
            before = text[: match.start()].rstrip()
            start = len(tokens_of(decoder, before)) if before else 0
            end = min(length, len(tokens_of(decoder, text[: match.end()])))
            positions += range(offset + min(start, end - 1), offset + end)
        offset += length
    return positions
