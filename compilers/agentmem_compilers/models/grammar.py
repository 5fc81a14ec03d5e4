"""Holding a local model's reply to a JSON Schema, with llguidance."""

from collections.abc import Sequence
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor

from agentmem_compilers.models.decoder import Decoder
from agentmem_stores.errors import InputError, ModelError, first_line

_VOCABULARIES: WeakKeyDictionary[Decoder, Any] = WeakKeyDictionary()
# Free whitespace lets a weak model write spaces until its tokens run out.
_LAYOUT: Any = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}


def require_schema(schema: str) -> None:
    """For a schema that a user gave."""
    from llguidance import LLMatcher

    try:
        problem = LLMatcher.validate_grammar(LLMatcher.grammar_from_json_schema(schema, defaults=_LAYOUT))
    except ValueError as error:
        problem = str(error)
    if problem:
        raise InputError(f"a reply cannot be held to this schema: {problem.strip()[:200]}")


class Grammar:
    """The state of each row of a batch. A finished reply may only stop."""

    def __init__(self, decoder: Decoder, schema: str, rows: int) -> None:
        from llguidance import LLMatcher
        from llguidance.hf import from_tokenizer

        if decoder not in _VOCABULARIES:
            size = max(decoder.model.get_output_embeddings().weight.shape[0], len(decoder.chat.tokenizer))
            try:
                _VOCABULARIES[decoder] = from_tokenizer(decoder.chat.tokenizer, size, sorted(decoder.stop_tokens))
            except (ValueError, TypeError) as error:
                raise ModelError(f"cannot hold {decoder.identity.name} to JSON: {first_line(error)}") from error
        self._vocabulary = _VOCABULARIES[decoder]
        grammar = LLMatcher.grammar_from_json_schema(schema, defaults=_LAYOUT)
        self._matchers = [LLMatcher(self._vocabulary, grammar, log_level=0) for _ in range(rows)]
        if self._matchers[0].is_error():
            raise ModelError(f"llguidance refuses the schema: {self._matchers[0].get_error()[:200]}")

    def restrict(self, logits: Tensor, rows: Sequence[int]) -> Tensor:
        """Logits [B, V] with -inf at every token that would break the schema."""
        # The torch helpers of llguidance go through torch.compile.
        from llguidance.numpy import allocate_token_bitmask, fill_next_token_bitmask

        bits = allocate_token_bitmask(len(rows), self._vocabulary.vocab_size)  # [B, V / 32]
        for place, row in enumerate(rows):
            fill_next_token_bitmask(self._matchers[row], bits, place)
        allowed = np.unpackbits(bits.view(np.uint8), axis=1, bitorder="little")[:, : logits.shape[1]]  # [B, V]
        return logits.masked_fill(torch.from_numpy(allowed == 0).to(logits.device), -torch.inf)

    def advance(self, tokens: Sequence[int], rows: Sequence[int]) -> None:
        for token, row in zip(tokens, rows, strict=True):
            self._matchers[row].consume_token(token)
