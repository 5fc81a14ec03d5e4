"""An encoder-decoder model, such as T5, as a `TextGenerator`."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from agentmem_compilers.models.device import out_of_memory_advice
from agentmem_compilers.models.generator import Decoding, Reply
from agentmem_compilers.models.kernels.int8 import precision_of
from agentmem_compilers.models.request import Request
from agentmem_stores.errors import InputError
from agentmem_stores.hashing import content_hash
from agentmem_stores.identity import ModelIdentity

_LONGEST_INPUT = 8192  # relative positions set no limit, but attention's cost grows with the square of the length


class Seq2SeqGenerator:
    """Decodes greedily. The model has no chat format, so it gets the turns' text and no system instruction."""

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
