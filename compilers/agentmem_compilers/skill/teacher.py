"""The teacher is the model with the skill as text. It gives replies, and its likeliest tokens at each position."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

import safetensors.torch
import torch
from torch import Tensor

from agentmem_compilers.models.decoding.generate import decode
from agentmem_compilers.models.generator import Decoding, Reply
from agentmem_compilers.models.llm.decoder import Decoder, Prompt
from agentmem_compilers.models.request import DEFAULT_SYSTEM, Request, with_text
from agentmem_compilers.models.training.processes import spread
from agentmem_compilers.progress import Progress, Step
from agentmem_compilers.skill.prompts import other_systems
from agentmem_stores.cache import Cache
from agentmem_stores.hashing import content_hash

TOP_TOKENS = 32


@dataclass(frozen=True)
class TeacherOutput:
    """The teacher's reply and top tokens for one request. Column 0 holds the token that was written.

    `request` is the student's, without the skill's text.
    """

    request: Request
    top_tokens: Tensor  # [T, K]
    top_logprobs: Tensor  # [T, K]
    bare_system: str | None = None  # the system instruction before any kept text was added to it

    @property
    def role(self) -> str:
        """The system instruction that the reader is given."""
        return self.request.system if self.bare_system is None else self.bare_system

    def with_request(self, request: Request) -> "TeacherOutput":
        """Pair the same reply with a request that includes the skill's kept text."""
        return replace(self, request=request, bare_system=self.role)

    @property
    def reply(self) -> list[int]:
        return self.top_tokens[:, 0].tolist()


def run_teacher(
    decoder: Decoder, skill_text: str, requests: Sequence[Request], decoding: Decoding, label: str, progress: Progress
) -> list[TeacherOutput]:
    """Generate the teacher's replies and scores in one greedy pass. Each batch is cached on disk."""
    prompts = [_prompt_with_text(decoder, skill_text, request) for request in requests]
    order = sorted(range(len(prompts)), key=lambda i: len(prompts[i].tokens) - prompts[i].shared)
    batches = [order[start : start + decoding.batch_size] for start in range(0, len(order), decoding.batch_size)]
    records = spread(_cached_record, ((decoder, [prompts[i] for i in members], decoding) for members in batches))
    teacher_outputs = dict[int, TeacherOutput]()
    progress(Step(label, 0, len(order)))
    for members, stored in zip(batches, map(safetensors.torch.load, records), strict=True):
        for row, i in enumerate(members):
            teacher_outputs[i] = TeacherOutput(requests[i], stored[f"{row}.tokens"], stored[f"{row}.logprobs"])
        progress(Step(label, len(teacher_outputs), len(order)))
    return [teacher_outputs[i] for i in range(len(requests))]


@torch.no_grad()
def score_replies(
    decoder: Decoder, skill_text: str, requests: Sequence[Request], replies: Sequence[Reply], batch_size: int
) -> list[TeacherOutput]:
    """Compute the teacher's top tokens along replies that it did not write."""
    written = [
        decoder.chat.encode_text(r.text) + decoder.end_of_turn * (not r.truncated or not r.text) for r in replies
    ]
    teacher_outputs = []
    for start in range(0, len(requests), batch_size):
        rows = list(zip(requests[start : start + batch_size], written[start:], strict=False))
        prompts = [(_prompt_with_text(decoder, skill_text, request), reply) for request, reply in rows]
        states = decoder.prefill([replace(prompt, tokens=prompt.tokens + reply[:-1]) for prompt, reply in prompts])[0]
        for hidden, (request, reply) in zip(states, rows, strict=True):
            tokens, logprobs = _likeliest(decoder.logits(hidden[-len(reply) :]), reply)
            teacher_outputs.append(TeacherOutput(request, tokens.cpu(), logprobs.cpu()))
    return teacher_outputs


def _prompt_with_text(decoder: Decoder, skill_text: str, request: Request) -> Prompt:
    """Make the teacher's prompt.

    The varied system instructions are replaced by the default one, so that the skill's text runs only once and the
    student learns to ignore them.
    """
    system = DEFAULT_SYSTEM if request.system in other_systems() else request.system
    return decoder.prompt(replace(request, system=with_text(system, skill_text)))


def _likeliest(logits: Tensor, written: Sequence[int]) -> tuple[Tensor, Tensor]:
    """Return the top tokens and their log-probabilities [N, K]. The written token goes first, even in a tie."""
    tokens = logits.scatter(1, torch.tensor(written, device=logits.device)[:, None], torch.inf).topk(TOP_TOKENS).indices
    return tokens, logits.log_softmax(dim=-1).gather(1, tokens)


def _cached_record(decoder: Decoder, prompts: Sequence[Prompt], decoding: Decoding) -> bytes:
    key = content_hash(decoder.cache_key, [p.tokens for p in prompts], decoding.max_new_tokens, TOP_TOKENS)
    return Cache("teacher").get_or_make(key, partial(_record, decoder, prompts, decoding))


def _record(decoder: Decoder, prompts: Sequence[Prompt], decoding: Decoding) -> bytes:
    columns: dict[str, list[Tensor]] = {}
    for step in decode(decoder, prompts, decoding):
        tokens, logprobs = _likeliest(step.logits, step.tokens)
        for row, row_tokens, row_logprobs in zip(step.rows, tokens.cpu(), logprobs.cpu(), strict=True):
            columns.setdefault(f"{row}.tokens", []).append(row_tokens)
            columns.setdefault(f"{row}.logprobs", []).append(row_logprobs)
    return safetensors.torch.save({name: torch.stack(rows) for name, rows in columns.items()})
