"""Computing the common prefixes of a batch's prompts only once."""

from dataclasses import replace
from itertools import pairwise

from agentmem_compilers.models.llm.chat import shared_length
from agentmem_compilers.models.llm.decoder import Decoder, Prompt
from agentmem_compilers.models.llm.kv import Past

_WORTH_SHARING_TOKENS = 16


def with_shared_starts(decoder: Decoder, prompts: list[Prompt]) -> list[Prompt]:
    """The prompts, with their common prefixes marked as shared.

    A prefix that all have, such as few-shot examples, is cached like a system instruction. A prefix that only some
    have, such as a conversation's earlier turns, is computed once for this batch.
    """
    if len(prompts) == 1:
        return prompts
    starts = [p.tokens[: len(p.tokens) - 1 if p.soft_tokens is None else p.soft_start] for p in prompts]
    common = min(shared_length(starts[0], start) for start in starts)
    prompts = [replace(p, shared=common) if common > p.shared + _WORTH_SHARING_TOKENS else p for p in prompts]
    repeated = [0] * len(prompts)
    # In sorted order, each prompt is next to the one with which it shares the longest prefix.
    for left, right in pairwise(sorted(range(len(prompts)), key=starts.__getitem__)):
        length = shared_length(starts[left], starts[right])
        repeated[left], repeated[right] = max(repeated[left], length), length
    computed: list[tuple[list[int], Past]] = []
    for row in sorted(range(len(prompts)), key=repeated.__getitem__, reverse=True):
        if (length := repeated[row]) > prompts[row].shared + _WORTH_SHARING_TOKENS:
            wanted = starts[row][:length]
            if (past := next((past for tokens, past in computed if tokens[:length] == wanted), None)) is None:
                computed.append((wanted, past := decoder.past_of(prompts[row], length)))
            prompts[row] = replace(prompts[row], shared=length, past=past)
    return prompts
