"""Training a selector: to point at the answer's span, which runs no decoder, and then through the frozen decoder."""

import random
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from agentmem_compilers.memorilla.examples import (
    QUESTION_BATCH,
    ModuleExample,
    gold_passages,
    prompt_and_reply,
    report_cut_answers,
)
from agentmem_compilers.memorilla.fit import TrainingStage, reply_loss, run_stages, sample_batch
from agentmem_compilers.memorilla.module_file import ModuleUse
from agentmem_compilers.memorilla.options import ModuleRecipe
from agentmem_compilers.memorilla.tokens.selector import Selector, TokenRow, selector_input, tokens_of
from agentmem_compilers.models.llm.decoder import Decoder, Prompt
from agentmem_compilers.models.processes import in_every_process
from agentmem_compilers.models.request import Request
from agentmem_compilers.models.retriever import Retriever
from agentmem_compilers.progress import Progress, Step
from agentmem_stores.collection.reading import Hit
from agentmem_stores.collection.records import Passage, View
from agentmem_stores.errors import InputError
from agentmem_stores.sources.questions import Question

_LABEL = "finding each question's passages"
_KEPT_CLOZE_WORDS = 10
_SPAN_BATCH = 16
_SPAN_RATE = 4e-3


@dataclass(frozen=True)
class SpanExample:
    """`answer` has the positions of the answer's tokens in the row. It is empty if no passage spells the answer out."""

    row: TokenRow
    answer: list[int]
    prompt: Prompt
    reply: list[int]
    sources: frozenset[str] = frozenset()  # the ids of the documents


def prepare_spans(
    examples: Sequence[ModuleExample], retriever: Retriever, usage: ModuleUse, slots: int, answer_tokens: int
) -> list[SpanExample]:
    """Search each question's passages as answering will, and find its answer in them."""
    decoder, store, progress = retriever.runtime.decoder, retriever.collection, retriever.runtime.progress
    examples, prepared, cut_count = [*map(_reworded, examples)], list[SpanExample](), 0
    progress(Step(_LABEL, 0, len(examples)))
    for start in range(0, len(examples), QUESTION_BATCH):
        batch = examples[start : start + QUESTION_BATCH]
        texts = [example.question.text for example in batch]
        views = [View(example.question.scope) for example in batch]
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


def _reworded(example: ModuleExample) -> ModuleExample:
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
) -> tuple[TokenRow, list[int]]:
    """If the search missed the gold passage, that takes the last hit's place."""
    passages, gold_hashes = [hit.passage for hit in hits], {passage.hash for passage in gold}
    if gold and gold_hashes.isdisjoint(passage.hash for passage in passages):
        passages[-1] = gold[0]
    texts = [passage.text for passage in passages]
    searched = [not gold or passage.hash in gold_hashes for passage in passages]
    row = TokenRow.of(decoder, question.text, texts, [hit.score for hit in hits])
    return row, answer_positions(decoder, row, texts, searched, question.answers[0])


def answer_positions(
    decoder: Decoder, row: TokenRow, texts: Sequence[str], searched: Sequence[bool], answer: str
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


def span_loss(selector: Selector, decoder: Decoder, batch: Sequence[SpanExample]) -> Tensor:
    """The negative log of the probability that falls on the answer's tokens."""
    _, logprobs = selector(selector_input(decoder, [example.row for example in batch]))
    on_answers = [row[example.answer].logsumexp(dim=0) for row, example in zip(logprobs, batch, strict=True)]
    return -torch.stack(on_answers).mean()


def answer_loss(selector: Selector, decoder: Decoder, batch: Sequence[SpanExample]) -> Tensor:
    selections = selector.select(selector_input(decoder, [example.row for example in batch]))
    prompts = [
        _with_soft_tokens(example.prompt, selection.soft_tokens.to(decoder.dtype))
        for example, selection in zip(batch, selections, strict=True)
    ]
    return reply_loss(decoder, prompts, [example.reply for example in batch])


@in_every_process
def fit_selector(
    selector: Selector,
    decoder: Decoder,
    examples: Sequence[SpanExample],
    recipe: ModuleRecipe,
    key: str,
    progress: Progress,
) -> None:
    """Train in place. The second stage changes how the kept tokens read, and never which ones are kept."""
    with_spans = [example for example in examples if example.answer]

    def span_batch(number: int) -> Tensor:
        return span_loss(selector, decoder, sample_batch(with_spans, number, _SPAN_BATCH, recipe.seed))

    def answer_batch(number: int) -> Tensor:
        return answer_loss(selector, decoder, sample_batch(examples, number, recipe.batch_size, recipe.seed + 1))

    stages = [
        TrainingStage("finding spans", recipe.warm_steps, _SPAN_RATE, span_batch),
        TrainingStage(
            "training", recipe.steps, recipe.learning_rate, answer_batch, [selector.closing, selector.output.weight]
        ),
    ]
    run_stages(selector, decoder, stages, recipe.seed, key, progress)


def _with_soft_tokens(prompt: Prompt, soft_tokens: Tensor) -> Prompt:
    """Short passages give fewer soft tokens than the prompt has placeholders for."""
    assert prompt.soft_tokens is not None
    start = prompt.soft_start
    tokens = prompt.tokens[: start + len(soft_tokens)] + prompt.tokens[start + len(prompt.soft_tokens) :]
    return replace(prompt, tokens=tokens, soft_tokens=soft_tokens)
