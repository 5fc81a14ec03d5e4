"""A model in this process as a `TextGenerator`. In fp32, a batch gives the same replies as its rows one by one."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from agentmem_compilers.models.decoding.replies import ReplyRow
from agentmem_compilers.models.decoding.scheduler import Limits, Prefill, Scheduler
from agentmem_compilers.models.device import out_of_memory_advice
from agentmem_compilers.models.generator import Decoding, Listener, Reply, StreamingGenerator
from agentmem_compilers.models.kernels.int8 import precision_of
from agentmem_compilers.models.llm.chat import shared_length
from agentmem_compilers.models.llm.decoder import Decoder, Prompt
from agentmem_compilers.models.request import Request
from agentmem_stores.errors import InputError
from agentmem_stores.hashing import content_hash
from agentmem_stores.identity import ModelIdentity

_LONGEST_INPUT = 8192  # relative positions set no limit, but attention's cost grows with the square of the length


class LocalGenerator(StreamingGenerator):
    """Each call has a scheduler of its own, so that no reply's rounding depends on what ran before."""

    def __init__(self, decoder: Decoder, prefill: Prefill | None = None) -> None:
        self.decoder, self._prefill = decoder, prefill

    @property
    def cache_key(self) -> str:
        return self.decoder.cache_key

    def prompt(self, request: Request) -> Prompt:
        return self.decoder.prompt(request)

    def check(self, request: Request) -> None:
        self.prompt(request)

    def stream(
        self, requests: Sequence[Request], decodings: Sequence[Decoding], listeners: Sequence[Listener | None]
    ) -> list[Reply]:
        rows: dict[int, ReplyRow] = {}
        for weights in dict.fromkeys(request.weights for request in requests):
            prompts = {n: self.prompt(request) for n, request in enumerate(requests) if request.weights == weights}
            limits = Limits.of_job(self.decoder, [*prompts.values()], max(d.max_new_tokens for d in decodings))
            scheduler = Scheduler(self.decoder, limits, self._prefill)
            for n, prompt in zip(prompts, _with_common_prefix([*prompts.values()], limits), strict=True):
                rows[n] = scheduler.add(prompt, decodings[n], listeners[n])
            with (
                out_of_memory_advice("lower --batch-size or --max-new-tokens"),
                weights.applied() if weights else nullcontext(),
            ):
                scheduler.drain()
        return [reply for n in sorted(rows) if (reply := rows[n].reply)]


def _with_common_prefix(prompts: list[Prompt], limits: Limits) -> list[Prompt]:
    """Have the decoder keep a prefix that all prompts have, such as few-shot examples, for later batches too."""
    first = prompts[0].shareable
    common = min((shared_length(first, prompt.shareable) for prompt in prompts[1:]), default=0)
    return [replace(p, shared=common) if common > p.shared + limits.worth_sharing_tokens else p for p in prompts]


@dataclass(frozen=True)
class DecodedStep:
    """One new token for each prompt that is still being answered, and the logits [B, V] that chose them."""

    rows: list[int]
    tokens: list[int]
    logits: Tensor


def decode(
    decoder: Decoder, prompts: Sequence[Prompt], decoding: Decoding, prefill: Prefill | None = None
) -> Iterator[DecodedStep]:
    """Decode the prompts as one batch, and yield each step, stop tokens included. Training needs the logits."""
    steps: list[DecodedStep] = []

    def observe(rows: list[ReplyRow], tokens: list[int], logits: Tensor) -> None:
        steps.append(DecodedStep([numbers[row] for row in rows], tokens, logits))

    # `generate` holds no cache of ours, and so takes only as many rows at once as a job would give it.
    limits = Limits() if decoder.abilities.cache else Limits.of_job(decoder, prompts, decoding.max_new_tokens)
    scheduler = Scheduler(decoder, limits, prefill, observe)
    numbers = {scheduler.add(prompt, decoding): number for number, prompt in enumerate(prompts)}
    while len(scheduler):
        scheduler.step()
        yield from steps
        steps.clear()


def opening_odds(decoder: Decoder, requests: Sequence[Request], words: Sequence[str]) -> list[list[float]]:
    """For each request, the odds [W] of its reply opening with each word, from one pass. They sum to 1.

    Only the words' first tokens are compared, so those must differ.
    """
    prompts, tokens = [*map(decoder.prompt, requests)], [decoder.chat.encode_text(word)[0] for word in words]
    prompts = _with_common_prefix(prompts, Limits.of_job(decoder, prompts, 1))
    odds: dict[int, list[float]] = {}
    with out_of_memory_advice("lower --concurrency"):
        for step in decode(decoder, prompts, Decoding(1)):
            odds |= zip(step.rows, step.logits[:, tokens].float().softmax(dim=-1).tolist(), strict=True)
    return [odds[row] for row in range(len(prompts))]


class Seq2SeqGenerator:
    """An encoder-decoder model, such as T5, which decodes greedily with its own `generate`.

    It has no chat format, so it gets the turns' text and no system instruction.
    """

    def __init__(self, model: Any, tokenizer: Any, identity: ModelIdentity) -> None:
        self._model, self._tokenizer, self._name = model.eval(), tokenizer, identity.name
        self._context: int = getattr(model.config, "max_position_embeddings", None) or _LONGEST_INPUT
        self.cache_key = content_hash(identity.fingerprint, precision_of(model), model.device.type)

    def check(self, request: Request) -> None:
        self._tokens(request)

    @torch.no_grad()
    def write(
        self, requests: Sequence[Request], decoding: Decoding, on_text: Callable[[str], None] | None = None
    ) -> list[Reply]:
        prompts, tokenizer = [*map(self._tokens, requests)], self._tokenizer
        batch = tokenizer.pad({"input_ids": prompts}, return_tensors="pt").to(self._model.device)
        with out_of_memory_advice("lower --batch-size"):
            rows = self._model.generate(**batch, max_new_tokens=decoding.max_new_tokens, do_sample=False, num_beams=1)
        replies = []
        for prompt, row in zip(prompts, rows[:, 1:].tolist(), strict=True):  # the first token only starts the decoder
            ended = tokenizer.eos_token_id in row
            count = row.index(tokenizer.eos_token_id) + 1 if ended else len(row)
            replies.append(
                Reply(tokenizer.decode(row, skip_special_tokens=True).strip(), len(prompt), count, not ended)
            )
        if on_text:
            on_text(replies[0].text)
        return replies

    def _tokens(self, request: Request) -> list[int]:
        text, tokenizer = "\n\n".join(turn.content for turn in request.turns), self._tokenizer
        for marker in tokenizer.all_special_tokens:  # T5 would read these as special tokens unless they are broken up
            text = text.replace(marker, f"{marker[0]} {marker[1:]}")
        tokens: list[int] = tokenizer(text, verbose=False)["input_ids"]
        if len(tokens) > self._context:
            raise InputError(f"the prompt has {len(tokens):,} tokens but {self._name} takes {self._context:,}")
        return tokens
