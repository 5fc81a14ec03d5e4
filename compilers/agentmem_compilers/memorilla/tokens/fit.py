"""Training a selector: to point at the answer's span, which runs no decoder, and then through the frozen decoder."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from agentmem_compilers.memorilla.fit import Stage, reply_loss, run_stages, sample_batch
from agentmem_compilers.memorilla.settings import Recipe
from agentmem_compilers.memorilla.tokens.dataset import SpanExample
from agentmem_compilers.memorilla.tokens.rows import selector_input
from agentmem_compilers.memorilla.tokens.selector import Selector
from agentmem_compilers.models.llm.decoder import Decoder, Prompt
from agentmem_compilers.models.training.processes import in_every_process
from agentmem_compilers.progress import Progress

_SPAN_BATCH, _SPAN_RATE = 16, 4e-3


def span_loss(selector: Selector, decoder: Decoder, batch: Sequence[SpanExample]) -> Tensor:
    """The negative log of the probability that falls on the answer's tokens."""
    _, logprobs = selector(selector_input(decoder, [example.row for example in batch]))
    return -torch.stack([row[e.answer].logsumexp(dim=0) for row, e in zip(logprobs, batch, strict=True)]).mean()


def answer_loss(selector: Selector, decoder: Decoder, batch: Sequence[SpanExample]) -> Tensor:
    selections = selector.select(selector_input(decoder, [example.row for example in batch]))
    prompts = [
        _with_soft_tokens(example.prompt, selection.soft_tokens.to(decoder.dtype))
        for example, selection in zip(batch, selections, strict=True)
    ]
    return reply_loss(decoder, prompts, [example.reply for example in batch])


@in_every_process
def fit_selector(
    selector: Selector, decoder: Decoder, examples: Sequence[SpanExample], recipe: Recipe, key: str, progress: Progress
) -> None:
    """Train in place. The second stage changes how the kept tokens read, and never which ones are kept."""
    with_spans = [example for example in examples if example.answer]

    def span_batch(number: int) -> Tensor:
        return span_loss(selector, decoder, sample_batch(with_spans, number, _SPAN_BATCH, recipe.seed))

    def answer_batch(number: int) -> Tensor:
        return answer_loss(selector, decoder, sample_batch(examples, number, recipe.batch_size, recipe.seed + 1))

    stages = [
        Stage("finding spans", recipe.warm_steps, _SPAN_RATE, span_batch),
        Stage("training", recipe.steps, recipe.learning_rate, answer_batch, [selector.closing, selector.output.weight]),
    ]
    run_stages(selector, decoder, stages, recipe.seed, key, progress)


def _with_soft_tokens(prompt: Prompt, soft_tokens: Tensor) -> Prompt:
    """Short passages give fewer soft tokens than the prompt has placeholders for."""
    assert prompt.soft_tokens is not None
    start = prompt.soft_start
    tokens = prompt.tokens[: start + len(soft_tokens)] + prompt.tokens[start + len(prompt.soft_tokens) :]
    return replace(prompt, tokens=tokens, soft_tokens=soft_tokens)
