"""Turning a conversation into tokens with the model's own template."""

import json
import re
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

from jinja2 import TemplateError

from agentmem_compilers.models.llm.calling.forms import ToolSupport, probe_tool_support
from agentmem_compilers.models.request import with_more_context
from agentmem_stores.errors import InputError, first_line
from agentmem_stores.hashing import content_hash
from agentmem_stores.sources.messages import TOOL, Message, ToolCall
from agentmem_stores.sources.tools.definitions import Tool

# These markers are lone surrogates. No valid text contains one, so they cannot collide with a user's text.
_SPLIT = "\ud800"  # where a text is tokenized in two parts
_SOFT = "\ud801"  # where soft tokens go
_SWITCHES = ("/think", "/no_think", "/system_override")
_CHARACTERS_PER_TOKEN = 8
_PLAIN_TEMPLATE = "{% for m in messages %}{{ m.role | capitalize }}: {{ m.content }}\n\n{% endfor %}Assistant:"


class ChatFormat:
    """Encodes conversations. It probes what the template can do, and never looks at the model's name."""

    def __init__(self, tokenizer: Any) -> None:
        self.tokenizer = tokenizer
        self._template = None if tokenizer.chat_template else _PLAIN_TEMPLATE
        # Markers such as <think> and <tool_call> are added tokens without being special ones.
        self.control_tokens: dict[str, int] = {
            token.content: number
            for number, token in tokenizer.added_tokens_decoder.items()
            if len(token.content) > 1 and (token.special or re.fullmatch(r"<.+>|\[.+\]", token.content))
        }
        self._marker = re.compile("|".join(map(re.escape, self.control_tokens)) or "(?!)")
        try:
            self.has_system_role = "probe-text" in self._render([_turn("system", "probe-text"), _turn("user", "u")])
        except InputError:
            self.has_system_role = False

    @property
    def cache_key(self) -> str:
        """Some templates write today's date into the prompt. For those, the key includes a rendered prompt."""
        dated = [self.text("s", [Message("user", "u")])] if "strftime_now" in str(self.tokenizer.chat_template) else []
        return content_hash(self.tokenizer.chat_template, len(self.tokenizer), *dated)

    @property
    def exported_template(self) -> str:
        """The template with thinking off, as it is here, for an engine that is to serve what was trained here."""
        template = str(self._template or self.tokenizer.get_chat_template()).removesuffix("\n")
        opening = f"{{% if add_generation_prompt %}}{{{{ {json.dumps(self._answer_opening)} }}}}{{% endif %}}"
        return "{% set enable_thinking = false %}" + template + (opening if self._answer_opening else "")

    @cached_property
    def tool_support(self) -> ToolSupport:
        return probe_tool_support(self._render, self.control_tokens)

    def encode(self, system: str, turns: Sequence[Message], tools: Sequence[Tool] = ()) -> list[int]:
        """The prompt, up to where the assistant starts to write."""
        return self._tokenize(self.text(system, turns, tools))

    def encode_around_soft_tokens(
        self,
        system: str,
        turns: Sequence[Message],
        frame: tuple[str, str] | None = None,
        tools: Sequence[Tool] = (),
        *,
        as_context: bool = False,
    ) -> tuple[list[int], list[int]]:
        """The prompt's tokens before and after the place where soft tokens go.

        That place is the start of the last turn's content or, with a `frame`, between its two texts after `system`.
        With `as_context`, it is the start of that turn's context.
        """
        if frame:
            system += _SOFT.join(frame)
        else:
            content = with_more_context(_SOFT, turns[-1].content) if as_context else _SOFT + turns[-1].content
            turns = [*turns[:-1], replace(turns[-1], content=content)]
        before, _, after = self.text(system, turns, tools).partition(_SOFT)
        return self._tokenize(before), self._tokenize(after)

    def encode_text(self, text: str) -> list[int]:
        """Plain text, with no template around it."""
        return self._tokenize(self._escape(text))

    def exceeds(self, text: str, tokens: int) -> bool:
        """Whether a text has more than this many tokens. If it is far longer, only its start is tokenized."""
        size = _CHARACTERS_PER_TOKEN * tokens
        while size < len(text) and len(self.encode_text(text[:size])) <= tokens + 1:  # the cut may split a token
            size *= 2
        return size < len(text) or (
            len(text.encode(errors="replace")) > tokens and len(self.encode_text(text)) > tokens
        )

    def encode_reply(self, reply: Message) -> list[int]:
        """An assistant's words and calls as the model would write them, without the token that ends the turn."""
        return self._tokenize(self._content(reply))

    @cached_property
    def call_opening(self) -> int:
        """The token with which every call starts."""
        return self.encode_reply(Message("assistant", "", (ToolCall("a"),)))[0]

    def prefix(self, system: str, tools: Sequence[Tool] = ()) -> list[int]:
        """The tokens that all prompts with this system instruction and these tools start with."""
        first, second = (self.encode(system, [Message("user", word)], tools) for word in ("a", "?"))
        return first[: shared_length(first, second)]

    def closing(self) -> list[int]:
        """What the template puts after an assistant's reply."""
        return self._tokenize(self._after_reply("u"))

    def encode_follow_up(self, text: str) -> list[int]:
        """The tokens from the end of a reply, through a user's turn with this text, to the start of the next reply."""
        return self._tokenize(self._after_reply(self._escape(text)) + self._answer_opening)

    def decode(self, tokens: Sequence[int]) -> str:
        return str(self.tokenizer.decode(list(tokens), skip_special_tokens=True))

    def split_reply(self, tokens: Sequence[int]) -> tuple[str, tuple[ToolCall, ...]]:
        """Split a reply into its words and its complete tool calls."""
        form = self.tool_support.form
        if form.marker not in self.control_tokens:
            words, marker, rest = self.decode(tokens).partition(form.marker)
            return words, form.read(marker + rest) if marker else ()
        if (marker_id := self.control_tokens[form.marker]) not in tokens:
            return self.decode(tokens), ()
        start = tokens.index(marker_id)
        return self.decode(tokens[:start]), form.read(self.tokenizer.decode(list(tokens[start:])))

    def _after_reply(self, text: str) -> str:
        return self._render([_turn("user", "u"), _turn("assistant", _SOFT), _turn("user", text)]).partition(_SOFT)[2]

    def text(self, system: str, turns: Sequence[Message], tools: Sequence[Tool] = ()) -> str:
        """The prompt before it is tokenized."""
        system = self._escape(system)
        for switch in self._switches:
            system = system.replace(switch, switch[0] + _SPLIT + switch[1:])
        return self._conversation(system, self._as_text_turns(turns), tools) + self._answer_opening

    @cached_property
    def _switches(self) -> list[str]:
        """Words that the template takes out of a system text as commands, as SmolLM3's does."""
        asking = [_turn("user", "u")]
        return [word for word in _SWITCHES if f"a{word}z" not in self._render(self._with_system(f"a{word}z", asking))]

    @cached_property
    def _answer_opening(self) -> str:
        """The text that takes the model past its reasoning.

        It closes a reasoning block that the template opens, or it starts the template's final channel.
        """
        asking = self._render([_turn("user", "u")])
        if asking.rstrip().endswith("<think>"):
            return "\n</think>\n\n"
        try:
            answering = self._render([_turn("user", "u"), _turn("assistant", _SOFT), _turn("user", "u")])
        except InputError:
            return ""
        opening = answering.partition(_SOFT)[0][len(asking) :]
        return opening if answering.startswith(asking) and self._marker.search(opening) else ""

    def _conversation(self, system: str, messages: list[dict[str, str]], tools: Sequence[Tool]) -> str:
        if not tools:
            return self._render(self._with_system(system, messages))
        support = self.tool_support
        records = [json.loads(self._escape(json.dumps(tool.record(), ensure_ascii=False))) for tool in tools]
        if support.lists_tools:
            instructed = self._with_system(f"{system}\n\n{support.instruction}".strip(), messages)
            # Some templates drop the tools under certain system messages, so each prompt is checked.
            if (text := self._render(instructed, tools=records)) != self._render(instructed):
                return text
        listing = "\n".join(json.dumps(record["function"], ensure_ascii=False) for record in records)
        system = f"{system}\n\nYou have these tools:\n{listing}\n\n{support.form.instruction}".strip()
        return self._render(self._with_system(system, messages))

    def _with_system(self, system: str, messages: list[dict[str, str]]) -> list[dict[str, str]]:
        # The system turn is always given, because some templates make up their own when it is absent.
        if self.has_system_role:
            return [_turn("system", system), *messages]
        return [_turn(messages[0]["role"], f"{system}\n\n{messages[0]['content']}".strip()), *messages[1:]]

    def _as_text_turns(self, turns: Sequence[Message]) -> list[dict[str, str]]:
        """Calls are always written into their turn's text, so that no template can drop them."""
        messages: list[dict[str, str]] = []
        for before, turn in zip([None, *turns], turns, strict=False):
            if turn.role != TOOL or self.tool_support.keeps_results:
                messages.append(_turn(turn.role, self._content(turn)))
                continue
            content = self._escape(turn.content).replace("</result", "<\\/result")  # it must not close its own block
            result = f"<result>{content}</result>"
            if before and before.role == TOOL:  # some templates demand that user and assistant take turns
                result = f"{messages.pop()['content']}\n{result}"
            messages.append(_turn("user", result))
        return messages

    def _content(self, turn: Message) -> str:
        calls = self.tool_support.form.write(turn.tool_calls, self._escape) if turn.tool_calls else ""
        return "\n".join(filter(None, [self._escape(turn.content), calls]))

    def _render(self, messages: Sequence[dict[str, Any]], **options: Any) -> str:
        try:
            return str(
                self.tokenizer.apply_chat_template(
                    list(messages),
                    chat_template=self._template,
                    tokenize=False,
                    add_generation_prompt=True,
                    enable_thinking=False,
                    **options,
                )
            )
        except (TemplateError, TypeError) as error:
            raise InputError(f"the model's chat template refuses this conversation: {first_line(error)}") from error

    def _escape(self, text: str) -> str:
        """Mark a split inside each control token that a user's text spells out, so that it is tokenized as text."""
        return self._marker.sub(lambda match: match[0][0] + _SPLIT + match[0][1:], text)

    def _tokenize(self, text: str) -> list[int]:
        pieces = self.tokenizer(text.split(_SPLIT), add_special_tokens=False, verbose=False)["input_ids"]
        return [token for piece in pieces for token in piece]


def _turn(role: str, content: str) -> dict[str, str]:
    return {"role": role, "content": content}


def shared_length(first: Sequence[int], second: Sequence[int]) -> int:
    """How many tokens two sequences share at their start."""
    return next(
        (i for i, (a, b) in enumerate(zip(first, second, strict=False)) if a != b), min(len(first), len(second))
    )
