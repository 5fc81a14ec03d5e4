"""The Responses API: converting its requests to chat completion requests, and replies to its items and events."""

import json
import time
import uuid
from collections.abc import AsyncIterator, Callable, Iterator
from itertools import count
from typing import Any

from agentmem_cli.serving.guards import error_body
from agentmem_cli.serving.response_tools import OfferedTools, function_call
from agentmem_compilers.agent.jobs import Event, Recalled
from agentmem_compilers.models.generator import Reply
from agentmem_compilers.models.request import with_text
from agentmem_stores.errors import InputError

PATH = "responses"
_TRANSLATED = ("input", "instructions", "max_output_tokens", "text")
_WITHOUT_EFFECT = ("include", "reasoning", "stream_options", "client_metadata")
STATEFUL = ("previous_response_id", "conversation", "prompt")
_NEUTRAL = {"truncation": "disabled", "background": False}
_ECHOED: dict[str, Any] = {
    "instructions": None,
    "max_output_tokens": None,
    "metadata": {},
    "temperature": None,
    "top_p": None,
    "tools": [],
    "tool_choice": "auto",
    "parallel_tool_calls": True,
}
"""The fields of a request that its response repeats, with their defaults."""


def as_chat_request(body: dict[str, Any], tools: OfferedTools) -> dict[str, Any]:
    """Unknown fields pass through, to be accepted or refused like those of a chat request."""
    if stateful := [name for name in STATEFUL if body.get(name)]:
        raise InputError(f"{stateful[0]} is not supported, since no response is stored; send the whole conversation")
    chat = {
        name: value
        for name, value in body.items()
        if name not in (*_TRANSLATED, *_WITHOUT_EFFECT) and (name, value) not in _NEUTRAL.items()
    }
    if not isinstance(text := body.get("text") or {}, dict) or not isinstance(form := text.get("format") or {}, dict):
        raise InputError("text.format must be an object")
    if form:
        chat["response_format"] = {"type": form.get("type"), "json_schema": form}
    return chat | {"messages": messages_of(body), "max_tokens": body.get("max_output_tokens"), "tools": tools.functions}


def messages_of(body: dict[str, Any]) -> list[dict[str, Any]]:
    """The input items as chat messages. Items that only their provider can read, such as reasoning, are skipped."""
    messages = [{"role": "system", "content": body["instructions"]}] if body.get("instructions") else []
    for item in items_of(body):
        if item.get("type") in ("function_call", "custom_tool_call"):
            if not messages or messages[-1]["role"] != "assistant":
                messages.append({"role": "assistant", "content": ""})
            messages[-1].setdefault("tool_calls", []).append(function_call(item))
        elif item.get("type") in ("function_call_output", "custom_tool_call_output"):
            messages.append(
                {"role": "tool", "content": _parts(item.get("output")), "tool_call_id": item.get("call_id")}
            )
        elif item.get("type") != "reasoning":
            messages.append({"role": item.get("role", item.get("type")), "content": _parts(item.get("content"))})
    return messages


def with_memories(body: dict[str, Any], recalled: Recalled) -> dict[str, Any]:
    """Add recalled memories to a request for another server. Only the instructions and the last user item change."""
    body, items = dict(body), [dict(item) for item in items_of(body)]
    if recalled.text:
        body["instructions"] = with_text(body.get("instructions") or "", recalled.text)
    if recalled.context and (user_items := [item for item in items if item.get("role") == "user"]):
        content, frame = user_items[-1].get("content") or "", {"type": "input_text", "text": recalled.before()}
        user_items[-1]["content"] = recalled.before(content) if isinstance(content, str) else [frame, *content]
        body["input"] = items
    return body


class ResponseBuilder:
    """Builds one response, whole or as server-sent events. `keep` gets it, unless the request forbids that."""

    def __init__(
        self,
        tools: OfferedTools,
        keep: Callable[[dict[str, Any]], None],
        body: dict[str, Any],
        model: str,
        recalled: Recalled,
    ) -> None:
        self._id, self._numbers = uuid.uuid4().hex, count()
        self._tools, self._keep = tools, None if body.get("store") is False else keep
        echoed = {name: value if body.get(name) is None else body[name] for name, value in _ECHOED.items()}
        head = {"id": f"resp_{self._id}", "object": "response", "created_at": int(time.time()), "model": model}
        self._head = head | echoed | {"error": None, "incomplete_details": None, "store": False} | recalled.reported
        if tools.left_out:
            self._head["tools_left_out"] = tools.left_out

    def whole(self, reply: Reply) -> dict[str, Any]:
        words = [self._message(reply.text)] if reply.text or not reply.tool_calls else []
        usage = {
            "input_tokens": reply.prompt_tokens,
            "input_tokens_details": {"cached_tokens": reply.cached_tokens, "cache_write_tokens": 0},
            "output_tokens": reply.new_tokens,
            "output_tokens_details": {"reasoning_tokens": 0},
            "total_tokens": reply.prompt_tokens + reply.new_tokens,
        }
        cut = {"status": "incomplete", "incomplete_details": {"reason": "max_output_tokens"}}
        ending = cut if reply.truncated else {"status": "completed"}
        output = [*words, *map(self._tools.item, reply.tool_calls)]
        response = self._head | ending | {"output": output, "usage": usage}
        if self._keep:
            self._keep(response)
        return response

    async def streamed(self, events: AsyncIterator[Event]) -> AsyncIterator[str]:
        started = self._head | {"status": "in_progress", "output": []}
        yield self._event("created", response=started)
        yield self._event("in_progress", response=started)
        is_open = False
        try:
            async for event in events:
                if not is_open and (isinstance(event, str) or (isinstance(event, Reply) and not event.tool_calls)):
                    is_open, item = True, self._message("") | {"status": "in_progress", "content": []}
                    yield self._event("output_item.added", output_index=0, item=item)
                    yield self._text_event("content_part.added", part=_text_part(""))
                if isinstance(event, str):
                    yield self._text_event("output_text.delta", delta=event, logprobs=[])
                elif isinstance(event, Reply):
                    for closing in self._closing_events(self.whole(event)):
                        yield closing
        except Exception as error:
            failure = {"code": "server_error", "message": error_body(error)[1]["error"]["message"]}
            yield self._event("failed", response=started | {"status": "failed", "error": failure})

    def _closing_events(self, response: dict[str, Any]) -> Iterator[str]:
        for index, item in enumerate(response["output"]):
            if item["type"] == "message":
                yield self._text_event("output_text.done", text=item["content"][0]["text"], logprobs=[])
                yield self._text_event("content_part.done", part=item["content"][0])
            else:
                place, field = (
                    {"item_id": item["id"], "output_index": index},
                    "input" if "input" in item else "arguments",
                )
                started = item | {field: "", "status": "in_progress"}
                yield self._event("output_item.added", output_index=index, item=started)
                yield self._event(f"{item['type']}_{field}.delta", delta=item[field], **place)
                yield self._event(f"{item['type']}_{field}.done", name=item["name"], **{field: item[field]}, **place)
            yield self._event("output_item.done", output_index=index, item=item)
        yield self._event(response["status"], response=response)

    def _message(self, text: str) -> dict[str, Any]:
        content = [_text_part(text)]
        return {
            "id": f"msg_{self._id}",
            "type": "message",
            "role": "assistant",
            "status": "completed",
            "content": content,
        }

    def _text_event(self, kind: str, **fields: object) -> str:
        return self._event(kind, item_id=f"msg_{self._id}", output_index=0, content_index=0, **fields)

    def _event(self, kind: str, **fields: object) -> str:
        data = {"type": f"response.{kind}", "sequence_number": next(self._numbers), **fields}
        return f"event: response.{kind}\ndata: {json.dumps(data)}\n\n"


def items_of(body: dict[str, Any]) -> list[dict[str, Any]]:
    items = [{"role": "user", "content": given}] if isinstance(given := body.get("input"), str) else given
    if not isinstance(items, list) or not items or not all(isinstance(item, dict) for item in items):
        raise InputError("input must be text, or a list of items")
    return items


def _parts(content: object) -> object:
    if not isinstance(content, list):
        return content
    is_text = (isinstance(part, dict) and part.get("type") in ("input_text", "output_text") for part in content)
    return [part | {"type": "text"} if plain else part for part, plain in zip(content, is_text, strict=True)]


def _text_part(text: str) -> dict[str, Any]:
    return {"type": "output_text", "text": text, "annotations": [], "logprobs": []}
