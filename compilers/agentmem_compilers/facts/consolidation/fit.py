"""Training the adapter, and measuring what else it changed.

loss = cross-entropy on the facts' replies and sentences + KL(base ‖ adapted) on a general prompt's reply
       + KL(base ‖ adapted) on a fact's reply, up to its answer, to a question that it does not answer
       + λ max(0, log adapted(a) - log base(a)) at each token of that reply, where a starts the fact's answer

KL alone hardly sees an answer that has grown from unlikely to nearly likely, and the last term does.
"""

from collections.abc import Sequence
from dataclasses import asdict, replace

import torch
from torch import Tensor
from torch.nn import functional

from agentmem_compilers.facts.adapter import Adapter
from agentmem_compilers.facts.consolidation.dataset import Misplaced, TrainingBatch
from agentmem_compilers.facts.probing import asking
from agentmem_compilers.models.decoding.local import LocalGenerator
from agentmem_compilers.models.device import out_of_memory_advice
from agentmem_compilers.models.generator import Decoding, write_cached
from agentmem_compilers.models.llm.decoder import Decoder
from agentmem_compilers.models.processes import in_every_process, local_shard
from agentmem_compilers.models.training.forcing import Forced, reply_states
from agentmem_compilers.models.training.loop import TrainingPlan, train
from agentmem_compilers.progress import Progress
from agentmem_stores.cache import Cache
from agentmem_stores.facts.rounds import WEIGHTS
from agentmem_stores.hashing import content_hash

_GENERAL = Decoding(max_new_tokens=32)
_HARM_BATCH = 8
_RISE_WEIGHT = 0.1  # λ


def general_replies(decoder: Decoder, prompts: Sequence[str]) -> list[Forced]:
    """Return the base model's reply to each prompt, tokenised for teacher forcing."""
    requests = [asking(prompt) for prompt in prompts]
    replies = write_cached(LocalGenerator(decoder), requests, _GENERAL)
    return [
        Forced(decoder.prompt(request).tokens, decoder.chat.encode_text(reply.text or "."))
        for request, reply in zip(requests, replies, strict=True)
    ]


@in_every_process
def fit(
    decoder: Decoder,
    adapter: Adapter,
    batches: Sequence[TrainingBatch],
    anchors: Sequence[Forced],
    learning_rate: float,
    checkpoints: Cache,
    progress: Progress,
) -> str:
    """Train the adapter. Return the key of its checkpoint, which the caller removes once the adapter is stored."""
    encode = decoder.chat.encode_text

    def loss_of_batch(number: int) -> Tensor:
        batch = batches[number % len(batches)]
        anchor, share = local_shard([anchors[number % len(anchors)]], turn=-1)
        drift = share * _divergence(*_predictions(decoder, adapter, anchor)).mean() if anchor else torch.zeros(())
        misplaced, share = local_shard(batch.misplaced, lambda one: len(encode(one.opening)) + 1, turn=-2)
        if misplaced:
            drift = drift + share * _spill_loss(decoder, adapter, misplaced, batch.system)
        exchanges = [
            Forced(decoder.prompt(replace(request, system=batch.system)).tokens, encode(reply) + decoder.end_of_turn)
            for request, reply in batch.exchanges
        ]
        sentences = [Forced(encode(start), encode(rest)) for start, rest in batch.sentences]
        local_rows, share = local_shard([*exchanges, *sentences], lambda row: len(row.reply))
        kinds = [row for row in local_rows if row in exchanges], [row for row in local_rows if row not in exchanges]
        if not (parts := [reply_states(decoder, rows) for rows in kinds if rows]):
            return drift
        states, tokens = map(torch.cat, zip(*parts, strict=True))  # [R, D], [R]
        return share * functional.cross_entropy(decoder.logits(states), tokens) + drift

    start, anchored = adapter.files()[WEIGHTS], [(row.prompt, row.reply) for row in anchors]
    key = content_hash(decoder.cache_key, start, [*map(asdict, batches)], anchored, learning_rate)
    with adapter.applied(), out_of_memory_advice("lower --batch-size"):
        optimizer = torch.optim.AdamW(adapter.parameters, learning_rate, weight_decay=0)
        plan = TrainingPlan(key, "training", len(batches))
        train(adapter.parameters, optimizer, loss_of_batch, plan, progress, checkpoints, decoder.dtype)
    return key


@torch.no_grad()
def harm(decoder: Decoder, adapter: Adapter, rows: Sequence[Forced]) -> float:
    """Return the mean KL divergence from the base model over these replies, in nats a token."""
    with adapter.applied(), out_of_memory_advice("use a smaller --model"):
        batches = (rows[at : at + _HARM_BATCH] for at in range(0, len(rows), _HARM_BATCH))
        parts = [_divergence(*_predictions(decoder, adapter, batch)) for batch in batches]
    return float(torch.cat(parts).mean())


def _spill_loss(decoder: Decoder, adapter: Adapter, misplaced: Sequence[Misplaced], system: str) -> Tensor:
    encode = decoder.chat.encode_text
    rows, starts = list[Forced](), list[list[int]]()
    for one in misplaced:
        # Past its first token, an answer follows from itself whatever was asked.
        start = encode(one.answer)[:1]
        rows.append(Forced(decoder.prompt(replace(one.request, system=system)).tokens, encode(one.opening) + start))
        starts += [start] * len(rows[-1].reply)
    base, adapted = _predictions(decoder, adapter, rows)
    rise = (adapted - base).gather(1, torch.tensor(starts, device=base.device))  # [R, 1]
    return _divergence(base, adapted).mean() + _RISE_WEIGHT * rise.relu().mean()


def _predictions(decoder: Decoder, adapter: Adapter, rows: Sequence[Forced]) -> tuple[Tensor, Tensor]:
    """Return the log-probabilities [R, V] at each reply token, without the adapter and with it. It must be applied."""
    with torch.no_grad(), adapter.applied(False):
        base = decoder.logits(reply_states(decoder, rows)[0]).log_softmax(dim=-1)
    return base, decoder.logits(reply_states(decoder, rows)[0]).log_softmax(dim=-1)


def _divergence(base: Tensor, adapted: Tensor) -> Tensor:
    """Return KL(base ‖ adapted) [R]."""
    return (base.exp() * (base - adapted)).sum(dim=-1)
