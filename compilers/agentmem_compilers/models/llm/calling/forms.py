"""How a model writes tool calls as text, and how to read them back."""

import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from agentmem_stores.sources.messages import ToolCall


@dataclass(frozen=True)
class CallForm:
    """Two calls are written as: opening NAME middle ARGUMENTS separator NAME middle ARGUMENTS closing.

    `marker` is the start of `opening`, and sets calls apart from words. With no `separator`, a turn holds one call.
    """

    marker: str
    opening: str
    middle: str
    separator: str | None
    closing: str

    def write(self, calls: Sequence[ToolCall], escape: Callable[[str], str] = str) -> str:
        """`escape` is applied to what a user may have written: names and arguments."""
        written = [escape(call.name) + self.middle + escape(call.arguments_json) for call in calls]
        separator = self.separator or f"{self.closing}\n{self.opening}"
        return self.opening + separator.join(written) + self.closing

    def read(self, text: str) -> tuple[ToolCall, ...]:
        """Parse the calls in a text that starts with `opening`. A call that was cut short is left out."""
        calls, position, lead = list[ToolCall](), 0, self.opening or ""
        while text.startswith(lead, position) and (end := text.find(self.middle, position + len(lead))) >= 0:
            name = text[position + len(lead) : end]
            try:
                arguments, position = json.JSONDecoder().raw_decode(text, end + len(self.middle))
            except (ValueError, RecursionError):
                break
            calls.append(ToolCall.of(name, arguments))
            if self.separator is None:
                break
            lead = self.separator
        return tuple(calls)

    @property
    def instruction(self) -> str:
        example = self.write([ToolCall("TOOL_NAME", '{"ARGUMENT": "VALUE"}')])
        return f"To call a tool, reply in this form:\n{example}\nIf no tool is needed, reply in words."


PLAIN = CallForm("<call>", "<call>", " ", "\n<call>", "")
"""The form for a model that has none of its own. It is short, since every token of a call costs a decoding step."""

BY_MARKER_TOKEN = (
    CallForm("<|tool_call|>", '<|tool_call|>[{"name": "', '", "arguments": ', '}, {"name": "', "}]"),
    CallForm(
        "<tool_call>",
        '<tool_call>\n{"name": "',
        '", "arguments": ',
        '}\n</tool_call>\n<tool_call>\n{"name": "',
        "}\n</tool_call>",
    ),
)
"""Granite's form and the Hermes form, for chat templates that ask for calls but cannot render one."""
