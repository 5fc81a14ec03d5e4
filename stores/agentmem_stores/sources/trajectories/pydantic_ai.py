"""Pydantic AI's messages, as `all_messages_json` writes them."""

from typing import Any

from agentmem_stores.sources.trajectories.episode import Episode, Transcript, text_of


def is_message(item: dict[str, Any]) -> bool:
    return item.get("kind") in ("request", "response") and "parts" in item


def read(record: dict[str, Any]) -> Episode:
    transcript = Transcript("pydantic-ai")
    for message in record["messages"]:
        transcript.system(text_of(message.get("instructions")))
        for part in message["parts"]:
            _add(transcript, part)
    return transcript.episode


def _add(transcript: Transcript, part: dict[str, Any]) -> None:
    kind, content, id = part["part_kind"].removeprefix("builtin-"), part.get("content"), part.get("tool_call_id")
    if kind == "system-prompt":
        transcript.system(text_of(content))
    elif kind == "user-prompt":
        transcript.user(text_of([p for p in content if isinstance(p, str)] if isinstance(content, list) else content))
    elif kind == "text":
        transcript.say(text_of(content))
    elif kind == "tool-call":
        transcript.call(part["tool_name"], part.get("args"), id)
    elif kind == "tool-return":
        transcript.result(content, id, flagged=part.get("outcome") in ("failed", "denied", "retried"))
    elif kind == "retry-prompt" and part.get("tool_name"):
        transcript.result("\n".join(map(_problem, content)) if isinstance(content, list) else content, id, flagged=True)


def _problem(error: dict[str, Any]) -> str:
    return f"{'.'.join(map(str, error.get('loc') or ()))}: {error['msg']}"
