"""Finding out what a chat template does with tools. Many templates silently drop tools or earlier calls."""

import json
import os
import re
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any

from agentmem_compilers.models.llm.calling.forms import BY_MARKER_TOKEN, PLAIN, CallForm
from agentmem_stores.errors import InputError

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
