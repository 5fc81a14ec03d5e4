"""The chat completions API: a request as a question and a way to decode, and the reply, whole or streamed."""

import json
import secrets
import time
import uuid
from collections.abc import AsyncIterator
from dataclasses import replace
from typing import Any

from agentmem_cli.serving.guards import error_body, field_of
from agentmem_compilers.agent.jobs import Event, Recalled
from agentmem_compilers.agent.setup import AgentSetup
from agentmem_compilers.models.generator import Decoding, Reply
from agentmem_compilers.models.llm.calling.lark import require_enforceable
from agentmem_compilers.models.request import with_text
from agentmem_compilers.models.settings import require_range
from agentmem_stores.errors import InputError
from agentmem_stores.sources.messages import ROLES, TOOL, Message, calls_of
from agentmem_stores.sources.questions import Question
from agentmem_stores.sources.tools.definitions import Toolset, tools_of

PATH = "chat/completions"
OUR_FIELDS = ("scope", "skill")
_SYSTEM_ROLES = ("system", "developer")
_MAX_MESSAGES = 10_000
_MAX_STOPS = 16
_MAX_STOP_CHARACTERS = 256
_NUMBERS = ("temperature", "top_p", "frequency_penalty", "presence_penalty", "repetition_penalty")
_KNOWN_FIELDS = {
    *("messages", "tools", "tool_choice", "parallel_tool_calls", *OUR_FIELDS),
    *("max_completion_tokens", "max_tokens", "seed", "top_k", "response_format", *_NUMBERS),
    *("stop", "stream", "stream_options"),
    # These have no effect on a reply.
    *("model", "user", "user_id", "metadata", "safety_identifier", "prompt_cache_key", "prompt_cache_retention"),
    *("store", "service_tier"),
}
# Clients send these fields by default. Each is accepted only at the value that changes nothing.
_NEUTRAL: dict[str, object] = {
    "n": 1,
    "logit_bias": {},
    "logprobs": False,
    "top_logprobs": 0,
    "min_p": 0,
    "modalities": ["text"],
    "reasoning_effort": "none",
    "enable_thinking": False,
    "chat_template_kwargs": {"enable_thinking": False},
}
_MOST_TOKENS = 1_000_000


def question_of(body: dict[str, Any], scope: str | None, *, whole: bool) -> Question:
    """With `whole`, this server answers: all turns and tools are kept, and parts that are not text are refused.

    Otherwise only memories are looked up, for the text up to the last user turn.
    """
    turns = turns_of(messages := body.get("messages", []), whole=whole)
    last = _last_user(messages)
    if whole and turns[-1].role not in ("user", TOOL):
        raise InputError("messages must end with a user turn or a tool's result")
    if last is None:
        raise InputError("messages has no user turn")
    kept = tuple(turn for turn in turns[: last + 1] if turn.role in ROLES)
    question = Question("1", kept, skill=_name(body, "skill"), scope=scope, tools=())
    return _with_tools(replace(question, messages=tuple(turns)), body) if whole else question


def turns_of(messages: object, *, whole: bool) -> list[Message]:
    if not isinstance(messages, list) or not 0 < len(messages) <= _MAX_MESSAGES:
        raise InputError(f"messages must be a list of 1 to {_MAX_MESSAGES:,} messages")
    return [_turn(message, f"messages[{number}]", whole) for number, message in enumerate(messages)]


def _name(body: dict[str, Any], field: str) -> str | None:
    if (name := body.get(field)) is not None and not (isinstance(name, str) and name.strip()):
        raise InputError(f"{field} must be a name")
    return name


def _with_tools(question: Question, body: dict[str, Any]) -> Question:
    """A request with no `tools` gets no tool calls, even if its skill was compiled with tools."""
    parallel = field_of(body, "parallel_tool_calls", bool, True)
    try:
        tools = tools_of(body.get("tools") or [])
    except ValueError as error:
        raise InputError(f"tools: {error}; serve --base-url passes any tool to your own server") from error
    if tools:
        require_enforceable(Toolset(tools))
    return replace(question, tools=tools, tool_choice=body.get("tool_choice"), parallel_calls=parallel)


def _turn(message: Any, where: str, whole: bool) -> Message:
    if not isinstance(message, dict) or not isinstance(role := message.get("role"), str):
        raise InputError(f"{where} must be an object with a role")
    role, content = "system" if role in _SYSTEM_ROLES else role, message.get("content")
    parts = [_text_part(content)] if isinstance(content, str) else [] if content is None else content
    if not isinstance(parts, list) or not all(isinstance(part, dict) for part in parts):
        raise InputError(f"{where}.content must be text or a list of parts")
    texts = [part["text"] for part in parts if part.get("type") == "text" and isinstance(part.get("text"), str)]
    if not whole:
        return Message(role, "\n".join(texts))
    if role not in (*ROLES, TOOL) or message.get("function_call"):
        raise InputError(f"{where}: only {', '.join((*ROLES, TOOL))} turns are supported; else use serve --base-url")
    try:
        calls = calls_of(message.get("tool_calls"))
    except ValueError as error:
        raise InputError(f"{where}.tool_calls {error}") from error
    if len(texts) < len(parts) or (content is None and not calls):
        raise InputError(f"{where}.content must be text; for other parts, use serve --base-url")
    return Message(role, "\n".join(texts), calls, str(message.get("tool_call_id") or ""))


def _last_user(messages: list[dict[str, Any]]) -> int | None:
    return next((index for index in reversed(range(len(messages))) if messages[index]["role"] == "user"), None)


def _text_part(text: str) -> dict[str, str]:
    return {"type": "text", "text": text}


def with_memories(messages: list[dict[str, Any]], recalled: Recalled) -> list[dict[str, Any]]:
    """The messages for a model that runs elsewhere, with the recalled memories.

    Only the first system turn and the last user turn change.
    """
    messages, last = [dict(message) for message in messages], _last_user(messages)
    if recalled.context and last is not None:
        content = messages[last].get("content") or ""
        is_text = isinstance(content, str)
        messages[last]["content"] = recalled.before(content) if is_text else [_text_part(recalled.before()), *content]
    if recalled.text and messages[0]["role"] in _SYSTEM_ROLES:
        content = messages[0].get("content") or ""
        is_text = isinstance(content, str)
        messages[0]["content"] = with_text(content, recalled.text) if is_text else [*content, _text_part(recalled.text)]
    elif recalled.text:
        messages.insert(0, {"role": "system", "content": recalled.text})
    return messages


def require_supported(body: dict[str, Any]) -> None:
    """A field that would be ignored is refused, so that no caller relies on it."""
    for name, value in body.items():
        if name not in _KNOWN_FIELDS and value not in (None, _NEUTRAL.get(name)):
            allowed = f" except as {json.dumps(_NEUTRAL[name])}" if name in _NEUTRAL else ""
            raise InputError(f"{name[:100]} is not supported{allowed}; serve --base-url passes it to your own server")
    field_of(body, "stream", bool)
    field_of(body, "stream_options", dict)


def decoding_of(body: dict[str, Any], setup: AgentSetup) -> Decoding:
    """What the request leaves out is as the server was started, except that the seed is drawn anew."""
    usual = setup.decoding
    limit = "max_tokens" if body.get("max_completion_tokens") is None else "max_completion_tokens"
    is_limited = setup.options.max_new_tokens or setup.team
    max_tokens = field_of(body, limit, int, usual.max_new_tokens if is_limited else _MOST_TOKENS)
    # A team was checked to fit the context only at the server's own token limit, so a request may not exceed that.
    require_range(limit, max_tokens, 1, usual.max_new_tokens if setup.team else _MOST_TOKENS)
    numbers = {name: field_of(body, name, int | float, getattr(usual, name)) for name in _NUMBERS}
    require_range("temperature", numbers["temperature"], 0, 10)  # `Decoding` would name the flag
    top_k = field_of(body, "top_k", int, 0)
    return replace(
        usual,
        max_new_tokens=max_tokens,
        seed=field_of(body, "seed", int, secrets.randbits(32)) % 2**32,
        schema=_schema_of(field_of(body, "response_format", dict, {"type": "text"})),
        top_k=0 if top_k == -1 else top_k,  # vLLM's spelling of no limit
        **numbers,
    )


def _schema_of(form: dict[str, Any]) -> str | None:
    from agentmem_compilers.models.decoding.sampling import require_schema

    match form:
        case {"type": "text"}:
            return None
        case {"type": "json_object"}:
            text = json.dumps({"type": "object"})
        case {"type": "json_schema", "json_schema": {"schema": dict() as schema}}:
            text = json.dumps(schema)
        case _:
            raise InputError("response_format must have the type text, json_object, or json_schema with a schema")
    require_schema(text)
    return text


def stops_of(body: dict[str, Any]) -> list[str]:
    given = field_of(body, "stop", str | list, [])
    stops: list[str] = [given] if isinstance(given, str) else given
    are_texts = all(isinstance(stop, str) and 0 < len(stop) <= _MAX_STOP_CHARACTERS for stop in stops)
    if len(stops) > _MAX_STOPS or not are_texts:
        raise InputError(f"stop takes up to {_MAX_STOPS} texts of 1 to {_MAX_STOP_CHARACTERS} characters")
    return stops


class CompletionBuilder:
    """Builds one chat completion, whole or as server-sent events."""

    def __init__(self, body: dict[str, Any], model: str, recalled: Recalled) -> None:
        self._head = {"id": f"chatcmpl-{uuid.uuid4().hex}", "created": int(time.time()), "model": model}
        self._reported = recalled.reported
        self._streams_usage = field_of(body, "stream_options", dict, {}).get("include_usage")

    def whole(self, reply: Reply) -> dict[str, Any]:
        message: dict[str, Any] = {"role": "assistant", "content": reply.text, "refusal": None}
        if reply.tool_calls:
            message |= {"content": reply.text or None, "tool_calls": [call.record() for call in reply.tool_calls]}
        choice = {"index": 0, "message": message, "logprobs": None, "finish_reason": _finish_reason(reply)}
        return self._head | {"object": "chat.completion", "choices": [choice], "usage": _usage(reply)} | self._reported

    async def streamed(self, events: AsyncIterator[Event]) -> AsyncIterator[str]:
        """The HTTP status has been sent by the time of a failure, so that is an event too."""
        head = self._head | {"object": "chat.completion.chunk"} | ({"usage": None} if self._streams_usage else {})

        def chunk(delta: dict[str, Any], finish: str | None = None, /, **more: object) -> str:
            return _event(head | {"choices": [{"index": 0, "delta": delta, "finish_reason": finish}], **more})

        yield chunk({"role": "assistant", "content": ""}, **self._reported)
        try:
            async for event in events:
                if isinstance(event, str):
                    yield chunk({"content": event})
                elif isinstance(event, Reply):
                    for index, call in enumerate(event.tool_calls):
                        yield chunk({"tool_calls": [{"index": index, **call.record()}]})
                    yield chunk({}, _finish_reason(event))
                    if self._streams_usage:
                        yield _event(head | {"choices": [], "usage": _usage(event)})
        except Exception as error:
            yield _event(error_body(error)[1])
        yield "data: [DONE]\n\n"


def _finish_reason(reply: Reply) -> str:
    if reply.truncated:
        return "length"
    return "tool_calls" if reply.tool_calls else "stop"


def _usage(reply: Reply) -> dict[str, Any]:
    read, written = reply.prompt_tokens, reply.new_tokens
    counts = {"prompt_tokens": read, "completion_tokens": written, "total_tokens": read + written}
    return counts | {"prompt_tokens_details": {"cached_tokens": reply.cached_tokens}}


def _event(value: object) -> str:
    return f"data: {json.dumps(value)}\n\n"
