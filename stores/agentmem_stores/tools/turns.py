"""Reads the tool calls of a message in OpenAI's chat format."""

import json

from agentmem_stores.sources.messages import ToolCall


def calls_of(listed: object) -> tuple[ToolCall, ...]:
    """Each call may be nested under `function`, and have its arguments as JSON text. Raises ValueError."""
    if not isinstance(listed, list | None):
        raise ValueError("must be a list of calls")
    return tuple(map(_call, listed or ()))


def _call(raw: object) -> ToolCall:
    fields = raw.get("function", raw) if isinstance(raw, dict) else None
    if not (
        isinstance(raw, dict) and isinstance(fields, dict) and isinstance(name := fields.get("name"), str) and name
    ):
        raise ValueError("has a call with no name")
    arguments: object = next((fields[key] for key in ("arguments", "args", "input") if fields.get(key)), {})
    try:
        arguments = json.loads(arguments) if isinstance(arguments, str) else arguments
        if isinstance(arguments, dict):
            call = ToolCall.of(name, arguments, str(raw.get("call_id") or raw.get("id") or ""))
            call.arguments_json.encode()  # This raises on half of a surrogate pair.
            return call
    except (ValueError, RecursionError):
        pass
    raise ValueError(f"has a call of {name[:130]} whose arguments are not a JSON object")
