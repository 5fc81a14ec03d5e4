"""What the model does with the skill as text: its replies, and its likeliest tokens at each position."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

import safetensors.torch
import torch
from torch import Tensor

from agentmem_compilers.models.decoder import Decoder, Prompt
from agentmem_compilers.models.generate import decode
from agentmem_compilers.models.memory import DEFAULT_SYSTEM, Request, with_text
from agentmem_compilers.models.processes import spread
from agentmem_compilers.models.writer import Decoding, Reply
from agentmem_compilers.progress import Progress, Step
from agentmem_compilers.skill.prompts import other_systems
from agentmem_stores.cache import Cache
from agentmem_stores.hashing import content_hash

TOP_TOKENS = 32


@dataclass(frozen=True)
class Lesson:
    """A request without the skill, and the reply that it got with it. Column 0 holds the token that was written."""

    request: Request
    top_tokens: Tensor  # [T, K]
    top_logprobs: Tensor  # [T, K]
    bare_system: str | None = None  # where the request's own holds text that the skill keeps

    @property
    def role(self) -> str:
        """The system instruction that the reader is given."""
        return self.request.system if self.bare_system is None else self.bare_system

    def beside(self, request: Request) -> "Lesson":
        """The same reply, to this request, which has some of the skill's text."""
        return replace(self, request=request, bare_system=self.role)

    @property
    def reply(self) -> list[int]:
        return self.top_tokens[:, 0].tolist()


def teach(
    decoder: Decoder, skill_text: str, requests: Sequence[Request], decoding: Decoding, label: str, progress: Progress
) -> list[Lesson]:
    """Replies and scores come from one greedy pass, cached by batch."""
    prompts = [_prompt_with_text(decoder, skill_text, request) for request in requests]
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


@torch.no_grad()
def score_replies(
    decoder: Decoder, skill_text: str, requests: Sequence[Request], replies: Sequence[Reply], batch_size: int
) -> list[Lesson]:
    """Lessons along replies that someone else wrote."""
    written = [
        decoder.chat.encode_text(r.text) + decoder.end_of_turn * (not r.truncated or not r.text) for r in replies
    ]
    lessons = []
    for start in range(0, len(requests), batch_size):
        rows = list(zip(requests[start : start + batch_size], written[start:], strict=False))
        prompts = [(_prompt_with_text(decoder, skill_text, request), reply) for request, reply in rows]
        states = decoder.prefill([replace(prompt, tokens=prompt.tokens + reply[:-1]) for prompt, reply in prompts])[0]
        for hidden, (request, reply) in zip(states, rows, strict=True):
            tokens, logprobs = _likeliest(decoder.logits(hidden[-len(reply) :]), reply)
            lessons.append(Lesson(request, tokens.cpu(), logprobs.cpu()))
    return lessons


def _prompt_with_text(decoder: Decoder, skill_text: str, request: Request) -> Prompt:
    """Our varied system instructions are left out, so that the text runs once and the skill learns to ignore them."""
    system = DEFAULT_SYSTEM if request.system in other_systems() else request.system
    return decoder.prompt(replace(request, system=with_text(system, skill_text)))


def _likeliest(logits: Tensor, written: Sequence[int]) -> tuple[Tensor, Tensor]:
    """Tokens and log-probabilities [N, K]. The written token goes first even where rounding ties it with another."""
    tokens = logits.scatter(1, torch.tensor(written, device=logits.device)[:, None], torch.inf).topk(TOP_TOKENS).indices
    return tokens, logits.log_softmax(dim=-1).gather(1, tokens)


def _cached_record(decoder: Decoder, prompts: Sequence[Prompt], decoding: Decoding) -> bytes:
    key = content_hash(decoder.cache_key, [p.tokens for p in prompts], decoding.max_new_tokens, TOP_TOKENS)
    return Cache("teacher").get_or_make(key, partial(_record, decoder, prompts, decoding))


def _record(decoder: Decoder, prompts: Sequence[Prompt], decoding: Decoding) -> bytes:
    columns: dict[str, list[Tensor]] = {}
    for step in decode(decoder, prompts, decoding):
        tokens, logprobs = _likeliest(step.logits, step.tokens)
        for row, own_tokens, own_logprobs in zip(step.rows, tokens.cpu(), logprobs.cpu(), strict=True):
            columns.setdefault(f"{row}.tokens", []).append(own_tokens)
            columns.setdefault(f"{row}.logprobs", []).append(own_logprobs)
    return safetensors.torch.save({name: torch.stack(rows) for name, rows in columns.items()})
