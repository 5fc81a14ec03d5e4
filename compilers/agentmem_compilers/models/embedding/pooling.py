"""Text vectors from the decoder itself."""

from collections.abc import Sequence

import torch

from agentmem_compilers.models.device import out_of_memory_advice
from agentmem_compilers.models.llm.decoder import Decoder, Prompt
from agentmem_compilers.progress import Note, Progress
from agentmem_stores.artifact import Array

_BATCH, _MAX_TOKENS = 16, 512


@torch.no_grad()
def mean_hidden_states(decoder: Decoder, texts: Sequence[str], progress: Progress) -> Array:
    """[N, D]: the mean final hidden state over each text's tokens."""
    limit = min(_MAX_TOKENS, decoder.context - 1)
    encoded = [decoder.chat.encode_text(text or " ") for text in texts]
    if cut := sum(len(tokens) > limit for tokens in encoded):
        progress(Note(f"keys were made from only the first {limit} tokens of {cut} text(s)", warning=True))
    # The first position is an attention sink with an outsize state, so it gets a token that is not the text's.
    prompts = [Prompt([min(decoder.stop_tokens, default=0), *tokens[:limit]]) for tokens in encoded]
    means = []
    with out_of_memory_advice("use a smaller --model, or a library built with --keys encoder"):
        for start in range(0, len(prompts), _BATCH):
            hidden, _ = decoder.prefill(batch := prompts[start : start + _BATCH])  # [B, T, D]
            means += [
                row[1 - len(prompt.tokens) :].float().mean(dim=0) for row, prompt in zip(hidden, batch, strict=True)
            ]
    return torch.stack(means).cpu().numpy()
