"""How much of an adapter's effect the written files keep."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from agentmem_compilers.metrics import contains_answer
from agentmem_compilers.models.decoding.generate import LocalGenerator, decode
from agentmem_compilers.models.generator import Decoding
from agentmem_compilers.models.llm.decoder import Decoder
from agentmem_compilers.models.training.forcing import Forced, reply_states
from agentmem_compilers.skill.loss import Scores, fidelity
from agentmem_compilers.workflows.exporting.contents import Contents

_DECODING, _TOP_TOKENS, _ROWS = Decoding(32), 32, 12


@dataclass(frozen=True)
class Reference:
    """The adapter's own replies, its likeliest tokens [T, K] along them, and their scores with and without it."""

    rows: list[Forced]
    tokens: Tensor
    with_adapter: Tensor
    without: Tensor


@torch.no_grad()
def reference_of(decoder: Decoder, contents: Contents) -> Reference:
    prompts = [decoder.prompt(request) for request in contents.requests[:_ROWS]]
    rows = [Forced(prompt.tokens, []) for prompt in prompts]
    with contents.weights.applied():
        for step in decode(decoder, prompts, _DECODING):
            for row, token in zip(step.rows, step.tokens, strict=True):
                rows[row].reply.append(token)
        with_adapter, tokens = _logprobs(decoder, rows).topk(_TOP_TOKENS)
    return Reference(rows, tokens, with_adapter, _logprobs(decoder, rows).gather(1, tokens))


@torch.no_grad()
def measure(decoder: Decoder, contents: Contents, reference: Reference) -> dict[str, Any]:
    """Compare the reference with `decoder`, which has the written files loaded."""
    logprobs, answered = _logprobs(decoder, reference.rows), None
    if contents.answers:
        replies = LocalGenerator(decoder).write(contents.requests, _DECODING)
        answered = sum(map(contains_answer, (reply.text for reply in replies), contents.answers))
    return {
        "prompts": len(reference.rows),
        "fidelity": fidelity(Scores(logprobs.gather(1, reference.tokens), reference.with_adapter, reference.without)),
        "same_tokens": float((logprobs.argmax(dim=1) == reference.tokens[:, 0]).float().mean()),
        "asked": len(contents.answers),
        "answered": answered,
    }


def _logprobs(decoder: Decoder, rows: list[Forced]) -> Tensor:
    """Return the log-probabilities [T, V] along all replies."""
    return decoder.logits(reply_states(decoder, rows)[0]).log_softmax(dim=-1).cpu()
