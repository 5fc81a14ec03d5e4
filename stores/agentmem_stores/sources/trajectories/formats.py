"""Detects a log's format from its content. The most specific signs are checked first."""

from collections.abc import Callable, Iterator
from typing import Any

from agentmem_stores.sources.trajectories import (
    anthropic,
    atif,
    claude_code,
    cline,
    gemini_cli,
    inspect_ai,
    langchain,
    mini_swe_agent,
    openai_chat,
    openai_responses,
    opencode,
    openhands,
    pydantic_ai,
    sharegpt,
    smolagents,
    swe_agent,
    tau_bench,
)
from agentmem_stores.sources.trajectories.episode import Episode, label, text_of

Reader = Callable[[dict[str, Any]], Episode]
NAMES = (
    *("openai-chat", "openai-responses", "anthropic", "claude-code", "swe-agent", "mini-swe-agent"),
    *("openhands", "tau-bench", "sharegpt", "atif", "otel-genai", "openinference"),
    *("cline", "smolagents", "gemini-cli", "langchain", "langfuse", "pydantic-ai", "inspect", "opencode"),
)
_RESPONSES_ITEMS = (*openai_responses.CALLS, *openai_responses.RESULTS, "reasoning", "response_item")


def record_reader(record: dict[str, Any]) -> Reader | None:
    """The reader for a record that is a whole episode, or None if the record is not one."""
    if label(record.get("schema_version")).startswith("ATIF"):
        return atif.read
    if label(record.get("trajectory_format")).startswith("mini-swe-agent"):
        return mini_swe_agent.read
    if gemini_cli.is_session(record) and "messages" in record:
        return gemini_cli.read
    if inspect_ai.is_sample(record):
        return inspect_ai.read
    if any(map(smolagents.is_step, _objects(record.get("steps")))):
        return smolagents.read_steps
    if read := _typed_messages_reader(record.get("messages")):
        return read
    if any({"action", "observation"} <= step.keys() for step in _objects(record.get("trajectory"))):
        return swe_agent.read
    if any({"role", "agent"} <= message.keys() for message in _objects(record.get("history"))):
        return swe_agent.read
    if {"traj", "reward"} <= record.keys() or {"messages", "termination_reason"} <= record.keys():
        return tau_bench.read
    if any(
        openhands.is_event(event) for name in ("history", "events", "items") for event in _objects(record.get(name))
    ):
        return openhands.read
    if {"history", "instance_id", "error"} <= record.keys():  # The run broke before its first event.
        return openhands.read
    if any("from" in turn for turn in _objects(record.get("conversations"))):
        return sharegpt.read
    if "responses_create_params" in record or any(map(_is_item, _objects([record.get("input"), record.get("output")]))):
        return openai_responses.read
    return _chat_reader(record) if any("role" in message for message in _objects(record.get("messages"))) else None


def events_as_record(events: list[Any]) -> tuple[Reader, dict[str, Any]] | None:
    """For separate events that together make one episode, return their reader and the record to give it."""
    objects = list(_objects(events))
    if any(map(claude_code.is_event, objects)):
        return claude_code.read, {"events": objects}
    if any(map(gemini_cli.is_session, objects)):
        return gemini_cli.read, {"lines": objects}
    if any(map(smolagents.is_step, objects)):
        return smolagents.read_steps, {"steps": objects}
    if read := _typed_messages_reader(objects):
        return read, {"messages": events}
    if any(event.get("type") in _RESPONSES_ITEMS for event in objects):
        return openai_responses.read, {"input": events}
    if any("role" in event for event in objects):
        return _chat_reader({"messages": events}), {"messages": events}
    if any(map(openhands.is_event, objects)):
        return openhands.read, {"events": events}
    if any({"from", "value"} <= event.keys() for event in objects):
        return sharegpt.read, {"conversations": events}
    return None


def _typed_messages_reader(messages: object) -> Reader | None:
    """The reader for messages that have no top-level `role` field."""
    signs = {
        langchain.is_message: langchain.read,
        pydantic_ai.is_message: pydantic_ai.read,
        opencode.is_message: opencode.read,
    }
    return next((read for is_sign, read in signs.items() if any(map(is_sign, _objects(messages)))), None)


def _chat_reader(record: dict[str, Any]) -> Reader:
    messages = list(_objects(record["messages"]))
    if cline.is_log(messages):
        return cline.read
    if smolagents.is_log(messages):
        return smolagents.read_messages
    kinds = {label(block.get("type")) for message in messages for block in _objects(message.get("content"))}
    if any(kind.endswith(("tool_use", "tool_result")) for kind in kinds):
        return anthropic.read
    if any(m.get("role") == "exit" or mini_swe_agent.RETURN_CODE.match(text_of(m.get("content"))) for m in messages):
        return mini_swe_agent.read
    return anthropic.read if "system" in record and not any(m.get("tool_calls") for m in messages) else openai_chat.read


def _is_item(item: dict[str, Any]) -> bool:
    return "role" in item or item.get("type") in _RESPONSES_ITEMS


def _objects(value: object) -> Iterator[dict[str, Any]]:
    """Yield the objects in a list, and in the lists directly inside it."""
    for item in value if isinstance(value, list) else ():
        yield from (inner for inner in (item if isinstance(item, list) else [item]) if isinstance(inner, dict))
