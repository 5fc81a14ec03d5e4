"""Precomputing what a memory cannot change: a prompt's KV cache, and its reply's states at the first reader layer."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from agentmem_compilers.models.device import available_bytes
from agentmem_compilers.models.llm.decoder import Decoder
from agentmem_compilers.models.llm.kv import Past, truncated
from agentmem_compilers.progress import Progress, Step
from agentmem_compilers.skill.imitation.targets import Target, Thread, targets_of
from agentmem_compilers.skill.reader import role_vector
from agentmem_stores.errors import ModelError

_BATCH_TOKENS, _SHARE_OF_MEMORY = 1024, 0.8


@dataclass(frozen=True)
class FrozenTurn:
    """The precomputed states of one turn. T counts reply tokens."""

    past: Past  # the KV cache of the prompt without its last token
    hidden: Tensor  # [T, D], entering the first reader layer
    role: Tensor  # [D]


def require_free_memory(decoder: Decoder, threads: Sequence[Thread]) -> None:
    """Refuse conversations whose caches would not fit in memory. On a CPU, the system would kill the build silently."""
    tokens = sum(len(thread.targets[-1].inputs) for thread in threads)
    needed = tokens * decoder.token_bytes // 2  # only the upper layers are cached
    budget = _SHARE_OF_MEMORY * available_bytes(decoder.device)
    if needed > budget:
        fitting = int(len(targets_of(threads)) * budget / needed)
        raise ModelError(f"these examples need {needed / 1e9:.1f} GB of memory; give --max-prompts {fitting} or fewer")


@torch.no_grad()
def freeze(
    decoder: Decoder, first_layer: int, threads: Sequence[Thread], label: str, progress: Progress
) -> dict[Target, FrozenTurn]:
    """A thread runs once, and its turns share views of one cache. Its last reply needs only the lower layers."""
    roles = {system: role_vector(decoder, system) for system in {t.targets[0].role for t in threads}}
    frozen: dict[Target, FrozenTurn] = {}
    total = len(targets_of(threads))
    progress(Step(label, 0, total))
    for batch in _batches(threads):
        lasts = [thread.targets[-1] for thread in batch]
        with decoder.recording(first_layer) as entering:
            _, cache = decoder.prefill([last.prompt for last in lasts])
        pasts = [cache.past(row, len(last.prompt.tokens) - 1, first_layer) for row, last in enumerate(lasts)]
        tokens, mask = decoder.pad([last.tokens for last in lasts], "right")
        hidden = torch.cat([entering[0], decoder.run_until(first_layer, decoder.embeddings(tokens), mask, cache)], 1)
        for row, thread in enumerate(batch):
            first_column = entering[0].shape[1] - len(lasts[row].prompt.tokens)  # prompts are right-aligned
            for target in thread.targets:
                context = len(target.prompt.tokens) - 1
                states = hidden[row, first_column + context :][: len(target.tokens)].clone()
                frozen[target] = FrozenTurn(truncated(pasts[row], context), states, roles[target.role])
        progress(Step(label, len(frozen), total))
    return frozen


def _batches(threads: Sequence[Thread]) -> list[list[Thread]]:
    """Group threads of similar length, so that little is spent on padding."""

    def length(thread: Thread) -> int:
        return len(thread.prompt.tokens) - thread.prompt.shared

    batches: list[list[Thread]] = []
    for thread in sorted(threads, key=length):
        if not batches or (len(batches[-1]) + 1) * length(thread) > _BATCH_TOKENS:
            batches.append([])
        batches[-1].append(thread)
    return batches
