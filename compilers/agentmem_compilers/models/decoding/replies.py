"""A reply in progress: its tokens as words and tool calls, and the row that the scheduler keeps for it."""

from dataclasses import replace

import numpy as np

from agentmem_compilers.models.decoding.sampling import ActionOdds, Sampler, new_matcher
from agentmem_compilers.models.generator import Decoding, Listener, Reply, without_thinking
from agentmem_compilers.models.llm.decoder import Decoder, Prompt
from agentmem_compilers.models.llm.kv import Past
from agentmem_compilers.models.request import Weights
from agentmem_stores.hashing import content_hash
from agentmem_stores.sources.messages import ToolCall

_TOKENS_SENT_SINGLY = 512


class ReplyBuilder:
    """Every engine gives its tokens to a builder, so that all engines parse words and tool calls alike."""

    def __init__(self, decoder: Decoder, prompt: Prompt, listener: Listener | None) -> None:
        self._decoder, self._prompt, self._listener = decoder, prompt, listener
        self._may_call = bool(prompt.toolset and prompt.toolset.allowed)
        self._sent_length = 0
        self.tokens: list[int] = []
        self.cached_tokens = 0
        self.odds = ActionOdds(decoder.chat.call_opening) if self._may_call else None

    def add(self, token: int) -> bool:
        """Add a token. Returns False if the listener wants no more."""
        self.tokens.append(token)
        if self._listener is None:
            return True
        # The whole reply is decoded each time, so a long one is decoded less often.
        is_due = len(self.tokens) % (1 + len(self.tokens) // _TOKENS_SENT_SINGLY) == 0
        return self._send_new_text(self._listener, self._settled_words() if is_due else "")

    def finish(self) -> Reply:
        is_cut = not self.tokens or self.tokens[-1] not in self._decoder.stop_tokens
        text, calls = self._words_and_calls()
        reply = Reply(
            text,
            self._prompt.length,
            len(self.tokens),
            is_cut,
            tool_calls=calls,
            confidence=self.odds.confidence(bool(calls)) if self.odds else 1.0,
            cached_tokens=self.cached_tokens,
        )
        if self._listener:
            self._send_new_text(self._listener, text)
            self._listener.end(reply)
        return reply

    def _send_new_text(self, listener: Listener, text: str) -> bool:
        piece, self._sent_length = text[self._sent_length :], max(self._sent_length, len(text))
        return listener.hear(piece, len(self.tokens))

    def _words_and_calls(self) -> tuple[str, tuple[ToolCall, ...]]:
        if not self._may_call:
            return self._decoder.text(self.tokens), ()
        words, calls = self._split()
        # Call ids are content hashes, so they differ within a conversation and repeat when it is run again.
        seed = content_hash(self._prompt.tokens, self.tokens)
        named = (replace(call, id=f"call_{content_hash(seed, index)[:24]}") for index, call in enumerate(calls))
        return without_thinking(words), tuple(named)

    def _split(self) -> tuple[str, tuple[ToolCall, ...]]:
        decoder = self._decoder
        return decoder.chat.split_reply([token for token in self.tokens if token not in decoder.stop_tokens])

    def _settled_words(self) -> str:
        """The words so far, without an ending that may be half of a character or the start of a tool call."""
        if not self._may_call:
            return self._decoder.text(self.tokens).rstrip("\ufffd")
        words = without_thinking(self._split()[0]).rstrip("\ufffd")
        marker = self._decoder.chat.tool_support.form.marker
        started = next((marker[:size] for size in range(len(marker), 0, -1) if words.endswith(marker[:size])), "")
        return words.removesuffix(started).rstrip()


class ReplyRow:
    """A request in progress. `prompt.shared` tokens need no prefill, and `reply` is set when the row has ended.

    `partition` is what rows must agree on to share a prefix.
    """

    def __init__(
        self,
        decoder: Decoder,
        prompt: Prompt,
        decoding: Decoding,
        listener: Listener | None,
        weights: Weights | None,
        scope: str | None,
    ) -> None:
        self.listener, self.weights, self.partition = listener, weights, (weights, scope)
        self.limit = min(decoding.max_new_tokens, decoder.context - len(prompt.tokens))
        self.can_cache = decoder.can_cache(prompt, decoding.max_new_tokens)
        self.prompt = prompt if self.can_cache else replace(prompt, shared=0)
        self.shareable = np.array(prompt.shareable if self.can_cache else [], np.int32)
        self._builder, self._stop_tokens = ReplyBuilder(decoder, prompt, listener), decoder.stop_tokens
        matcher = new_matcher(decoder, decoding.schema, prompt.toolset)
        self.sampler = Sampler(decoding, prompt.tokens, matcher, self._builder.odds)
        self.reply: Reply | None = None
        self.steps_waited = 0
        self.is_retried = False
        self.prefilled = 0  # of the shared tokens, those that ran for this row

    @property
    def remaining(self) -> int:
        """The tokens that are still to be prefilled."""
        return self.prompt.length - self.prompt.shared

    @property
    def written(self) -> int:
        return len(self._builder.tokens)

    @property
    def length(self) -> int:
        return self.prompt.length + self.written

    def resume_at(self, tokens: int, past: Past) -> None:
        """Take the keys and values of the prompt's first `tokens` tokens from `past`."""
        self.prompt = replace(self.prompt, shared=tokens, past=past)

    def count_cached(self) -> int:
        """Once the row is prefilled, count the tokens that it took from others, for its reply to report."""
        self._builder.cached_tokens = self.prompt.shared - self.prefilled
        return self._builder.cached_tokens

    def cut(self) -> None:
        """End the reply with the next token."""
        self.limit = self.written + 1

    def take(self, token: int) -> None:
        is_wanted = self._builder.add(token)
        if not is_wanted or self.written == self.limit or token in self._stop_tokens:
            self.reply = self._builder.finish()
