"""Decoding with a model's own `generate`, for what our cache cannot hold. Our sampler still chooses the tokens."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from transformers import GenerationConfig, LogitsProcessorList, StoppingCriteriaList

from agentmem_compilers.models.decoding.stepping import DecodedStep, TokenChooser, at_last_token, edits_of
from agentmem_compilers.models.generator import Decoding
from agentmem_compilers.models.llm.decoder import Decoder, Prompt


@torch.no_grad()
def generate_steps(
    decoder: Decoder, prompts: Sequence[Prompt], decoding: Decoding, on_step: Callable[[DecodedStep], None]
) -> None:
    """Call `on_step` for each token. Several prompts at once need a decoder with `abilities.padding`."""
    chooser, rows, written = TokenChooser(decoder, prompts, decoding), list(range(len(prompts))), 0

    def choose(_: Tensor, logits: Tensor) -> Tensor:
        """Turn logits [B, V] into scores that leave `generate` only our chosen token in each row."""
        nonlocal rows, written
        written += 1
        chosen = chooser.choose(active_logits := logits[rows], rows)
        scores = torch.full_like(logits, -torch.inf)
        scores[:, 0], scores[rows, chosen] = -1, 0
        on_step(step := DecodedStep(rows, chosen.tolist(), active_logits))
        ended = step.ended | {row for row, token in zip(rows, step.tokens, strict=True) if token in decoder.stop_tokens}
        rows = [row for row in rows if row not in ended and written < chooser.limits[row]]
        return scores

    def is_done(tokens: Tensor, *_: object, **__: object) -> Tensor:
        return torch.full((len(tokens),), not rows, device=tokens.device)

    tokens, mask = decoder.pad([prompt.tokens for prompt in prompts], "left")
    has_soft_tokens = any(prompt.soft_tokens is not None for prompt in prompts)
    inputs = decoder.model_inputs(decoder.embed(prompts)[0]) if has_soft_tokens else {}
    # A model that drops its cache midway reads the reply again, so the edits cover all of it.
    edits, original_config = at_last_token(edits_of(prompts), lambda: written + 1), decoder.model.generation_config
    decoder.model.generation_config = GenerationConfig()  # the model's own penalties would change the logits
    try:
        with decoder.editing(*edits):
            decoder.model.generate(
                input_ids=tokens,
                attention_mask=mask.long(),
                max_new_tokens=max(chooser.limits),
                pad_token_id=0,
                logits_processor=LogitsProcessorList([choose]),
                stopping_criteria=StoppingCriteriaList([is_done]),
                **inputs,
            )
    finally:
        decoder.model.generation_config = original_config
