"""What the model does with the skill as text: its replies, and its likeliest tokens at each position."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

import safetensors.torch
import torch
from torch import Tensor

from agentmem_compilers.models.decoder import Decoder, Prompt
from agentmem_compilers.models.generate import decode
from agentmem_compilers.models.memory import Request, with_text
from agentmem_compilers.models.processes import spread
from agentmem_compilers.models.writer import Decoding
from agentmem_compilers.progress import Progress, Step
from agentmem_stores.cache import Cache
from agentmem_stores.hashing import content_hash

TOP_TOKENS = 32


@dataclass(frozen=True)
class Lesson:
    """A request without the skill, and the reply that it got with it. Column 0 holds the token that was written."""

    request: Request
    top_tokens: Tensor  # [T, K]
    top_logprobs: Tensor  # [T, K]

    @property
    def reply(self) -> list[int]:
        return self.top_tokens[:, 0].tolist()


def teach(
    decoder: Decoder, skill_text: str, requests: Sequence[Request], decoding: Decoding, label: str, progress: Progress
) -> list[Lesson]:
    """Replies and scores come from one greedy pass, cached by batch."""
    prompts = [decoder.prompt(replace(request, system=with_text(request.system, skill_text))) for request in requests]
    order = sorted(range(len(prompts)), key=lambda i: len(prompts[i].tokens) - prompts[i].shared)
    batches = [order[start : start + decoding.batch_size] for start in range(0, len(order), decoding.batch_size)]
    records = spread(_cached_record, ((decoder, [prompts[i] for i in members], decoding) for members in batches))
    lessons = dict[int, Lesson]()
    progress(Step(label, 0, len(order)))
    for members, stored in zip(batches, map(safetensors.torch.load, records), strict=True):
        for row, i in enumerate(members):
            lessons[i] = Lesson(requests[i], stored[f"{row}.tokens"], stored[f"{row}.logprobs"])
        progress(Step(label, len(lessons), len(order)))
    return [lessons[i] for i in range(len(requests))]


def _cached_record(decoder: Decoder, prompts: Sequence[Prompt], decoding: Decoding) -> bytes:
    key = content_hash(decoder.cache_key, [p.tokens for p in prompts], decoding.max_new_tokens, TOP_TOKENS)
    return Cache("teacher").get_or_make(key, partial(_record, decoder, prompts, decoding))


def _record(decoder: Decoder, prompts: Sequence[Prompt], decoding: Decoding) -> bytes:
    columns: dict[str, list[Tensor]] = {}
    for step in decode(decoder, prompts, decoding):
        # The written token goes first even where rounding ties it with another.
        written = torch.tensor(step.tokens, device=step.logits.device)[:, None]
        tokens = step.logits.scatter(1, written, torch.inf).topk(TOP_TOKENS).indices  # [B, K]
        logprobs = step.logits.log_softmax(dim=-1).gather(1, tokens)
        for row, own_tokens, own_logprobs in zip(step.rows, tokens.cpu(), logprobs.cpu(), strict=True):
            columns.setdefault(f"{row}.tokens", []).append(own_tokens)
            columns.setdefault(f"{row}.logprobs", []).append(own_logprobs)
    return safetensors.torch.save({name: torch.stack(rows) for name, rows in columns.items()})
