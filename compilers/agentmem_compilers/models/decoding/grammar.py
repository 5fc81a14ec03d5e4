"""Constraining a local model's reply to a JSON Schema, or to valid tool calls, with llguidance."""

import json
from collections.abc import Sequence
from functools import lru_cache
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor

from agentmem_compilers.models.llm.calling.lark import JSON_LAYOUT, UNICODE_ESCAPES, reply_grammar, schema_rule
from agentmem_compilers.models.llm.decoder import Decoder
from agentmem_stores.errors import InputError, ModelError, first_line
from agentmem_stores.tools.definitions import Toolset

_COMPILERS: WeakKeyDictionary[Decoder, "_GrammarCompiler"] = WeakKeyDictionary()
_GRAMMARS_KEPT = 64


def require_schema(schema: str) -> None:
    """Refuse a user's schema if llguidance cannot enforce it."""
    from llguidance import LLMatcher

    try:
        problem = LLMatcher.validate_grammar(LLMatcher.grammar_from_json_schema(schema, defaults=JSON_LAYOUT))
    except ValueError as error:
        problem = str(error)
    if problem:
        raise InputError(f"a reply cannot be held to this schema: {problem.strip()[:200]}")


def new_matcher(decoder: Decoder, schema: str | None, toolset: Toolset | None) -> Any:
    """An llguidance matcher at the start of a reply, or None if the reply is unconstrained."""
    if schema is None and toolset is None:
        return None
    return _compiler(decoder).matcher(schema, toolset).deep_copy()


def grammar_text(decoder: Decoder, schema: str | None, toolset: Toolset | None) -> str:
    """The grammar of `new_matcher` as Lark text, without one option that vLLM's older llguidance refuses."""
    return _compiler(decoder).text(schema, toolset).replace(f", {json.dumps(UNICODE_ESCAPES)[1:-1]}", "")


def allowed_tokens(bitmasks: Sequence[bytes], vocabulary_size: int) -> Tensor:
    """Unpack matchers' bit masks into booleans [B, V]."""
    bits = np.stack([np.frombuffer(bitmask, np.uint8) for bitmask in bitmasks])
    return torch.from_numpy(np.unpackbits(bits, axis=1, count=vocabulary_size, bitorder="little")).bool()


class Grammar:
    """Tracks where each row of a batch is in its grammar. Once a reply is complete, only a stop token is allowed."""

    def __init__(self, decoder: Decoder, schema: str | None, toolsets: Sequence[Toolset | None]) -> None:
        self._matchers = [new_matcher(decoder, schema, toolset) for toolset in toolsets]

    def restrict(self, logits: Tensor, rows: Sequence[int]) -> Tensor:
        """Logits [B, V] with -inf at every token that would break a row's grammar."""
        allowed = torch.ones(logits.shape, dtype=torch.bool)
        if indices := [index for index, row in enumerate(rows) if self._matchers[row]]:
            bitmasks = [self._matchers[rows[index]].compute_bitmask() for index in indices]
            allowed[indices] = allowed_tokens(bitmasks, logits.shape[1])
        return logits.masked_fill(~allowed.to(logits.device), -torch.inf)

    def advance(self, tokens: Sequence[int], rows: Sequence[int]) -> None:
        for token, row in zip(tokens, rows, strict=True):
            if self._matchers[row]:
                self._matchers[row].consume_token(token)


def _vocabulary(decoder: Decoder) -> Any:
    from llguidance.hf import from_tokenizer

    size = max(decoder.model.get_output_embeddings().weight.shape[0], len(decoder.chat.tokenizer))
    try:
        return from_tokenizer(decoder.chat.tokenizer, size, sorted(decoder.stop_tokens))
    except (ValueError, TypeError) as error:
        raise ModelError(f"cannot hold {decoder.identity.name} to a grammar: {first_line(error)}") from error


class _GrammarCompiler:
    def __init__(self, decoder: Decoder) -> None:
        self._vocabulary, self._chat = _vocabulary(decoder), decoder.chat
        # llguidance does not match a control token as text, so a grammar must name it by its id.
        self._token_ids = {
            text: n for text, n in self._chat.control_tokens.items() if self._vocabulary.is_special_token(n)
        }
        self.matcher = lru_cache(_GRAMMARS_KEPT)(self._matcher)

    def text(self, schema: str | None, toolset: Toolset | None) -> str:
        if toolset is None:
            return f"start: {schema_rule(schema or '{}')}"
        return reply_grammar(toolset, self._chat.tool_support.form, self._token_ids, schema)

    def _matcher(self, schema: str | None, toolset: Toolset | None) -> Any:
        from llguidance import LLMatcher

        if toolset is None:
            grammar = LLMatcher.grammar_from_json_schema(schema or "{}", defaults=JSON_LAYOUT)
        else:
            grammar = self.text(schema, toolset)
        if (matcher := LLMatcher(self._vocabulary, grammar, log_level=0)).is_error():
            raise ModelError(f"llguidance refuses the schema: {matcher.get_error()[:200]}")
        return matcher


def _compiler(decoder: Decoder) -> _GrammarCompiler:
    if decoder not in _COMPILERS:
        _COMPILERS[decoder] = _GrammarCompiler(decoder)
    return _COMPILERS[decoder]
