"""Anthropic messages."""

from typing import Any

from agentmem_stores.sources.trajectories.episode import Episode, Transcript, text_of


def read(record: dict[str, Any]) -> Episode:
    transcript = Transcript("anthropic")
    transcript.system(text_of(record.get("system")))
    for message in record["messages"]:
        add_message(transcript, message["role"], message.get("content"))
    return transcript.episode


def add_message(transcript: Transcript, role: str, content: Any) -> None:
    """Add one message. A server-side tool has its call and its result in the same message."""
    blocks = content if isinstance(content, list) else [{"type": "text", "text": text_of(content)}]
    text = text_of([block for block in blocks if block.get("type") == "text"])
    if role == "assistant":
        transcript.say(text)
    for block in blocks:
        if block.get("type", "").endswith("tool_use"):
            transcript.call(block.get("name"), block.get("input"), block.get("id"))
        elif block.get("type", "").endswith("tool_result"):
            transcript.result(block.get("content"), block.get("tool_use_id"), flagged=block.get("is_error"))
    if role != "assistant":
        (transcript.user if role == "user" else transcript.system)(text)
