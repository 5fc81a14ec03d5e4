"""How a model writes tool calls as text, how to read them back, and finding out which form its chat template has.

A template is probed and not trusted, since many silently drop tools or earlier calls.
"""

import json
import os
import re
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Any

from agentmem_stores.errors import InputError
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


Render = Callable[..., str]
"""Renders messages, as dictionaries, and any `tools` to text. Raises InputError if the template refuses them."""

_TOOL = {
    "type": "function",
    "function": {
        "name": "probe_tool",
        "description": "A probe.",
        "parameters": {"type": "object", "properties": {"probe_key": {"type": "string", "description": "A probe."}}},
    },
}
_ARGUMENTS = {"probe_key": "probe_value"}
_CALL_ID = "probe1234"  # Mistral's templates demand nine characters
_USER = {"role": "user", "content": "probe-question"}
_SYSTEM = {"role": "system", "content": "probe-system"}


@dataclass(frozen=True)
class ToolSupport:
    """`lists_tools` and `keeps_results` say whether the template can be trusted with `tools=` and with `tool` turns.

    `instruction` is the template's text on how to call a tool. It is set only if a system message would remove it.
    """

    form: CallForm
    lists_tools: bool
    keeps_results: bool
    instruction: str = ""


def probe_tool_support(render: Render, added_tokens: Collection[str]) -> ToolSupport:
    def attempt(*messages: dict[str, Any], **options: Any) -> str:
        try:
            return render(list(messages), **options)
        except InputError:
            return ""

    bare, instructed = attempt(_USER, tools=[_TOOL]), attempt(_SYSTEM, _USER, tools=[_TOOL])
    known = (form for form in BY_MARKER_TOKEN if form.marker in added_tokens and form.marker in bare)
    form = _written_form(attempt, added_tokens) or next(known, PLAIN)
    result = {"role": "tool", "content": "probe-result", "tool_call_id": _CALL_ID}
    keeps_results = "probe-result" in attempt(_USER, {"role": "assistant", "content": "probe-reply"}, result)
    # A template that lists tools also asks for its own form, so it is used only if that form was understood.
    lists_tools = form is not PLAIN and "probe_tool" in (instructed or bare)
    is_removed = lists_tools and instructed and form.marker not in instructed
    sentences = re.split(r"(?<=\.) |\n", bare) if is_removed else []
    return ToolSupport(form, lists_tools, keeps_results, " ".join(s for s in sentences if form.marker in s))


def _written_form(attempt: Callable[..., str], added_tokens: Collection[str]) -> CallForm | None:
    """The form in which the template itself writes calls, if it does so with the arguments as JSON."""
    call = {"id": _CALL_ID, "type": "function", "function": {"name": "probe_tool", "arguments": _ARGUMENTS}}
    before, found, after = attempt(_USER, {"role": "assistant", "content": "probe-reply"}, _USER).partition(
        "probe-reply"
    )

    def turn_with(count: int) -> str:
        text = attempt(_USER, {"role": "assistant", "content": "", "tool_calls": [call] * count}, _USER)
        start = len(os.path.commonprefix([before, text]))  # noqa: RUF071
        end = len(os.path.commonprefix([after[::-1], text[::-1]]))  # noqa: RUF071
        return text[start : len(text) - end].strip() if found and end == len(after) else ""

    one_call = rf"probe_tool(.+?){re.escape(json.dumps(_ARGUMENTS))}"
    single = re.fullmatch(rf"(.+?){one_call}(.*)", turn_with(1), re.DOTALL)
    if not single or _CALL_ID in single[0]:
        return None
    opening, middle, closing = single.groups()
    double = re.fullmatch(rf".+?{one_call}(.+?){one_call}.*", turn_with(2), re.DOTALL)
    marker = max((token for token in added_tokens if opening.startswith(token)), key=len, default=opening)
    return CallForm(marker, opening, middle, double[2] if double else None, closing)
