"""The chat completions API, answered by the local model."""

import json
import time
import uuid
from collections.abc import AsyncIterator
from typing import Any

from agentmem_cli.serving.errors import error_body
from agentmem_compilers.agent.jobs import Event, Recalled
from agentmem_compilers.models.generator import Reply


async def whole_reply(model: str, recalled: Recalled, events: AsyncIterator[Event]) -> dict[str, Any]:
    (reply,) = [event async for event in events if isinstance(event, Reply)]
    message: dict[str, Any] = {"role": "assistant", "content": reply.text, "refusal": None}
    if reply.tool_calls:
        message |= {"content": reply.text or None, "tool_calls": [call.record() for call in reply.tool_calls]}
    choice = {"index": 0, "message": message, "logprobs": None, "finish_reason": _finish_reason(reply)}
    return _head(model, "chat.completion") | {"choices": [choice], "usage": _usage(reply)} | recalled.reported


async def streamed_reply(
    model: str, recalled: Recalled, events: AsyncIterator[Event], with_usage: bool
) -> AsyncIterator[str]:
    """Yield server-sent events. The HTTP status has been sent by then, so a failure is an event too."""
    head = _head(model, "chat.completion.chunk") | ({"usage": None} if with_usage else {})

    def chunk(delta: dict[str, Any], finish: str | None = None, /, **more: object) -> str:
        return _event(head | {"choices": [{"index": 0, "delta": delta, "finish_reason": finish}], **more})

    yield chunk({"role": "assistant", "content": ""}, **recalled.reported)
    try:
        async for event in events:
            if isinstance(event, str):
                yield chunk({"content": event})
            elif isinstance(event, Reply):
                for index, call in enumerate(event.tool_calls):
                    yield chunk({"tool_calls": [{"index": index, **call.record()}]})
                yield chunk({}, _finish_reason(event))
                if with_usage:
                    yield _event(head | {"choices": [], "usage": _usage(event)})
    except Exception as error:
        yield _event(error_body(error)[1])
    yield "data: [DONE]\n\n"


def _head(model: str, kind: str) -> dict[str, Any]:
    return {"id": f"chatcmpl-{uuid.uuid4().hex}", "object": kind, "created": int(time.time()), "model": model}


def _finish_reason(reply: Reply) -> str:
    return "length" if reply.truncated else "tool_calls" if reply.tool_calls else "stop"


def _usage(reply: Reply) -> dict[str, int]:
    read, written = reply.prompt_tokens, reply.new_tokens
    return {"prompt_tokens": read, "completion_tokens": written, "total_tokens": read + written}


def _event(value: object) -> str:
    return f"data: {json.dumps(value)}\n\n"
