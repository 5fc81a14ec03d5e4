"""The chat completions API, answered by the local model."""

import json
import time
import uuid
from collections.abc import AsyncIterator
from dataclasses import dataclass
from typing import Any

from agentmem_cli.serving.errors import error_body
from agentmem_cli.serving.messages import OUR_FIELDS
from agentmem_compilers.agent.jobs import Event, Recalled, Sampling
from agentmem_compilers.agent.setup import AgentSettings
from agentmem_compilers.models.grammar import require_schema
from agentmem_compilers.models.settings import require_range
from agentmem_compilers.models.writer import Reply
from agentmem_stores.errors import InputError

_USED = ("messages", "stream", "stream_options", "temperature", "seed", "stop", "response_format")
_LIMITS = ("max_completion_tokens", "max_tokens")
_WITHOUT_EFFECT = ("model", "user", "metadata", "safety_identifier", "prompt_cache_key", "parallel_tool_calls")
# Clients send these unasked. Each is accepted at the value that changes nothing.
_NEUTRAL: dict[str, object] = {"n": 1, "top_p": 1, "frequency_penalty": 0, "presence_penalty": 0, "logit_bias": {}}
_NEUTRAL |= {"logprobs": False, "store": False, "tools": [], "tool_choice": "none", "modalities": ["text"]}
_MAX_STOPS, _MAX_STOP_CHARACTERS = 16, 256


@dataclass(frozen=True)
class Options:
    sampling: Sampling
    max_tokens: int
    stops: list[str]
    stream: bool
    stream_usage: bool


def options_of(body: dict[str, Any], settings: AgentSettings) -> Options:
    given = {name: value for name, value in body.items() if value is not None}
    for name, value in given.items():
        if name not in (*_USED, *_LIMITS, *_WITHOUT_EFFECT, *OUR_FIELDS) and _NEUTRAL.get(name) != value:
            allowed = f" except as {json.dumps(_NEUTRAL[name])}" if name in _NEUTRAL else ""
            raise InputError(f"{name[:100]} is not supported{allowed}; serve --base-url passes it to your own server")

    def field(name: str, kinds: Any, what: str, default: Any) -> Any:
        if name in given and type(given[name]) not in kinds:
            raise InputError(f"{name} must be {what}")
        return given.get(name, default)

    limit = next((name for name in _LIMITS if name in given), _LIMITS[0])
    max_tokens = field(limit, [int], "a whole number", settings.decoding.max_new_tokens)
    temperature = field("temperature", [int, float], "a number", settings.decoding.temperature)
    # A team's need of context was checked for the server's own limit.
    require_range(limit, max_tokens, 1, settings.decoding.max_new_tokens if settings.team else 1_000_000)
    require_range("temperature", temperature, 0, 10)
    seed, stops = field("seed", [int], "a whole number", None), field("stop", [str, list], "text or a list", [])
    stops = [stops] if isinstance(stops, str) else stops
    if len(stops) > _MAX_STOPS or not all(
        isinstance(own, str) and 0 < len(own) <= _MAX_STOP_CHARACTERS for own in stops
    ):
        raise InputError(f"stop takes up to {_MAX_STOPS} texts of 1 to {_MAX_STOP_CHARACTERS} characters")
    schema = _schema(field("response_format", [dict], "an object", {"type": "text"}))
    sampling = Sampling(temperature, seed % 2**32 if temperature and seed is not None else None, schema)
    usage = field("stream_options", [dict], "an object", {}).get("include_usage")
    return Options(sampling, max_tokens, stops, field("stream", [bool], "true or false", False), bool(usage))


async def whole_reply(model: str, recalled: Recalled, events: AsyncIterator[Event]) -> dict[str, Any]:
    (reply,) = [event async for event in events if isinstance(event, Reply)]
    message = {"role": "assistant", "content": reply.text, "refusal": None}
    choice = {"index": 0, "message": message, "logprobs": None, "finish_reason": _finish(reply)}
    return _head(model, "chat.completion") | {"choices": [choice], "usage": _usage(reply), "trace": recalled.trace}


async def streamed_reply(
    model: str, recalled: Recalled, events: AsyncIterator[Event], with_usage: bool
) -> AsyncIterator[str]:
    """Server-sent events. The status has been sent by then, so a failure is an event too."""
    head = _head(model, "chat.completion.chunk") | ({"usage": None} if with_usage else {})

    def chunk(delta: dict[str, str], finish: str | None = None, **more: object) -> str:
        return _event(head | {"choices": [{"index": 0, "delta": delta, "finish_reason": finish}], **more})

    yield chunk({"role": "assistant", "content": ""}, trace=recalled.trace)
    try:
        async for event in events:
            if isinstance(event, str):
                yield chunk({"content": event})
            elif isinstance(event, Reply):
                yield chunk({}, _finish(event))
                if with_usage:
                    yield _event(head | {"choices": [], "usage": _usage(event)})
    except Exception as error:
        yield _event(error_body(error)[1])
    yield "data: [DONE]\n\n"


def _schema(form: dict[str, Any]) -> str | None:
    if form.get("type") == "text":
        return None
    named = form.get("json_schema") if form.get("type") == "json_schema" else None
    schema = (
        {"type": "object"} if form.get("type") == "json_object" else isinstance(named, dict) and named.get("schema")
    )
    if not isinstance(schema, dict):
        raise InputError("response_format must have the type text, json_object, or json_schema with a schema")
    require_schema(text := json.dumps(schema))
    return text


def _head(model: str, kind: str) -> dict[str, Any]:
    return {"id": f"chatcmpl-{uuid.uuid4().hex}", "object": kind, "created": int(time.time()), "model": model}


def _finish(reply: Reply) -> str:
    return "length" if reply.truncated else "stop"


def _usage(reply: Reply) -> dict[str, int]:
    read, written = reply.prompt_tokens, reply.new_tokens
    return {"prompt_tokens": read, "completion_tokens": written, "total_tokens": read + written}


def _event(value: object) -> str:
    return f"data: {json.dumps(value)}\n\n"
