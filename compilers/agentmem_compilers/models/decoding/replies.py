"""Turning a row's tokens into its reply, and streaming the text to a listener."""

from dataclasses import replace

from agentmem_compilers.models.generator import Listener, Reply, without_thinking
from agentmem_compilers.models.llm.decoder import Decoder, Prompt
from agentmem_stores.hashing import content_hash
from agentmem_stores.sources.messages import ToolCall


class ReplyBuilder:
    """Every engine gives its tokens to a builder, so that all engines parse words and tool calls alike."""

    def __init__(self, decoder: Decoder, prompt: Prompt, listener: Listener | None) -> None:
        self._decoder, self._prompt, self._listener = decoder, prompt, listener
        self._may_call = bool(prompt.toolset and prompt.toolset.allowed)
        self._sent_length = 0
        self.tokens: list[int] = []

    def add(self, token: int) -> bool:
        """Add a token. Returns False if the listener wants no more."""
        self.tokens.append(token)
        return self._listener is None or self._send_new_text(self._listener, self._settled_words())

    def finish(self) -> Reply:
        is_cut = not self.tokens or self.tokens[-1] not in self._decoder.stop_tokens
        text, calls = self._words_and_calls()
        reply = Reply(text, len(self._prompt.tokens), len(self.tokens), is_cut, tool_calls=calls)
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
