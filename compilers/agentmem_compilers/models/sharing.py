"""Computing once what the prompts of a batch have in common."""

from dataclasses import replace
from itertools import pairwise

from agentmem_compilers.models.chat import shared_length
from agentmem_compilers.models.decoder import Decoder, Prompt
from agentmem_compilers.models.kv import Past

_WORTH_SHARING_TOKENS = 16


def with_shared_starts(decoder: Decoder, prompts: list[Prompt]) -> list[Prompt]:
    """Turns that all have, such as examples, are kept like a system instruction. A conversation's past runs once."""
    if len(prompts) == 1:
        return prompts
    starts = [p.tokens[: len(p.tokens) - 1 if p.soft_tokens is None else p.soft_start] for p in prompts]
    common = min(shared_length(starts[0], start) for start in starts)
    prompts = [replace(p, shared=common) if common > p.shared + _WORTH_SHARING_TOKENS else p for p in prompts]
    repeated = [0] * len(prompts)
    # In sorted order, the prompt that starts most like another stands beside it.
    for one, other in pairwise(sorted(range(len(prompts)), key=starts.__getitem__)):
        length = shared_length(starts[one], starts[other])
        repeated[one], repeated[other] = max(repeated[one], length), length
    computed: list[tuple[list[int], Past]] = []
    for row in sorted(range(len(prompts)), key=repeated.__getitem__, reverse=True):
        if (length := repeated[row]) > prompts[row].shared + _WORTH_SHARING_TOKENS:
            wanted = starts[row][:length]
            if (past := next((past for tokens, past in computed if tokens[:length] == wanted), None)) is None:
                computed.append((wanted, past := decoder.past_of(prompts[row], length)))
            prompts[row] = replace(prompts[row], shared=length, past=past)
    return prompts
