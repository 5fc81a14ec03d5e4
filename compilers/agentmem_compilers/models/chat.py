"""Turning a conversation into tokens with the model's own template."""

import re
from collections.abc import Sequence
from typing import Any

from jinja2 import TemplateError

from agentmem_stores.errors import InputError, first_line
from agentmem_stores.hashing import content_hash
from agentmem_stores.sources.messages import Message

# Lone surrogates: no valid text contains them, so they cannot collide with a user's.
_SPLIT, _SOFT = "\ud800", "\ud801"
_PLAIN_TEMPLATE = "{% for m in messages %}{{ m.role | capitalize }}: {{ m.content }}\n\n{% endfor %}Assistant:"


class ChatFormat:
    """Probes what a template can do; never looks at the model's name."""

    def __init__(self, tokenizer: Any) -> None:
        self.tokenizer = tokenizer
        self._template = None if tokenizer.chat_template else _PLAIN_TEMPLATE
        # Markers such as <think> and <tool_call> are added tokens without being special ones.
        markers = [
            token.content
            for token in tokenizer.added_tokens_decoder.values()
            if len(token.content) > 1 and (token.special or re.fullmatch(r"<.+>|\[.+\]", token.content))
        ]
        self._marker = re.compile("|".join(map(re.escape, markers)) or "(?!)")
        try:
            self.has_system_role = "probe-text" in self._render([Message("system", "probe-text"), Message("user", "u")])
        except InputError:
            self.has_system_role = False

    @property
    def cache_key(self) -> str:
        return content_hash(self.tokenizer.chat_template, len(self.tokenizer))

    def encode(self, system: str, turns: Sequence[Message]) -> list[int]:
        """The prompt, up to where the assistant starts to write."""
        return self._tokenize(self._text(system, turns))

    def encode_around_soft_tokens(
        self, system: str, turns: Sequence[Message], frame: tuple[str, str] | None = None
    ) -> tuple[list[int], list[int]]:
        """The prompt before and after the start of the last turn's content, or the middle of a frame after `system`."""
        if frame:
            system += _SOFT.join(frame)
        else:
            turns = [*turns[:-1], Message(turns[-1].role, _SOFT + turns[-1].content)]
        before, _, after = self._text(system, turns).partition(_SOFT)
        return self._tokenize(before), self._tokenize(after)

    def encode_text(self, text: str) -> list[int]:
        """Plain text, with no template around it."""
        return self._tokenize(self._defuse(text))

    def prefix(self, system: str) -> list[int]:
        """The tokens that all prompts with this system instruction start with."""
        one, other = (self.encode(system, [Message("user", word)]) for word in ("a", "?"))
        return one[: shared_length(one, other)]

    def closing(self) -> list[int]:
        """What the template puts after an assistant's reply."""
        text = self._render([Message("user", "u"), Message("assistant", _SOFT), Message("user", "u")])
        return self._tokenize(text.partition(_SOFT)[2])

    def decode(self, tokens: Sequence[int]) -> str:
        return str(self.tokenizer.decode(list(tokens), skip_special_tokens=True))

    def _text(self, system: str, turns: Sequence[Message]) -> str:
        # The system turn is always given, because some templates make up their own when it is absent.
        if self.has_system_role:
            messages = [Message("system", system), *turns]
        else:
            messages = [Message(turns[0].role, f"{system}\n\n{turns[0].content}".strip()), *turns[1:]]
        return self._render([Message(message.role, self._defuse(message.content)) for message in messages])

    def _render(self, messages: Sequence[Message]) -> str:
        try:
            return str(
                self.tokenizer.apply_chat_template(
                    [{"role": message.role, "content": message.content} for message in messages],
                    chat_template=self._template,
                    tokenize=False,
                    add_generation_prompt=True,
                    enable_thinking=False,
                )
            )
        except TemplateError as error:
            raise InputError(f"the model's chat template refuses this conversation: {first_line(error)}") from error

    def _defuse(self, text: str) -> str:
        """Mark a cut inside each control token that a user's text spells out, so that it is read as text."""
        return self._marker.sub(lambda match: match[0][0] + _SPLIT + match[0][1:], text)

    def _tokenize(self, text: str) -> list[int]:
        pieces = self.tokenizer(text.split(_SPLIT), add_special_tokens=False, verbose=False)["input_ids"]
        return [token for piece in pieces for token in piece]


def shared_length(one: Sequence[int], other: Sequence[int]) -> int:
    """How many tokens two sequences share at their start."""
    return next((i for i, (a, b) in enumerate(zip(one, other, strict=False)) if a != b), min(len(one), len(other)))
