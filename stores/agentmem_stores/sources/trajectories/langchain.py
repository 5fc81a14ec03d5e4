"""LangChain and LangGraph messages, as `model_dump`, `messages_to_dict` and `dumpd` write them."""

from typing import Any

from agentmem_stores.sources.trajectories.episode import Episode, Transcript, label
from agentmem_stores.sources.trajectories.openai_chat import add_message

_ROLES = {"human": "user", "ai": "assistant", "system": "system", "tool": "tool", "function": "tool"}


def is_message(item: dict[str, Any]) -> bool:
    return "role" not in item and _kind(item) in ("human", "ai")


def read(record: dict[str, Any]) -> Episode:
    transcript = Transcript("langchain")
    for message in map(as_chat_message, record["messages"]):
        add_message(transcript, message)
    return transcript.episode


def as_chat_message(message: dict[str, Any]) -> dict[str, Any]:
    """Convert to OpenAI's form. LangChain lists calls with unparsable arguments apart, and they are kept too."""
    fields: dict[str, Any] = message.get("kwargs") or message.get("data") or message
    calls = [*(fields.get("tool_calls") or ()), *(fields.get("invalid_tool_calls") or ())]
    return fields | {"role": _ROLES.get(kind := _kind(message)) or fields.get("role") or kind, "tool_calls": calls}


def _kind(message: dict[str, Any]) -> str:
    is_constructor = message.get("type") == "constructor" and isinstance(message.get("id"), list)
    name = label([None, *message["id"]][-1] if is_constructor else message.get("type"))
    return name.removesuffix("Chunk").removesuffix("Message").lower()
