"""Gemini CLI's sessions: one JSON record, or lines that add, replace and rewind its messages."""

from itertools import takewhile
from typing import Any

from agentmem_stores.sources.trajectories.episode import Episode, Transcript, label, text_of


def is_session(item: dict[str, Any]) -> bool:
    return {"sessionId", "projectHash"} <= item.keys()


def read(record: dict[str, Any]) -> Episode:
    transcript, lines = Transcript("gemini-cli"), record.get("lines") or [record]
    for message in _messages(lines):
        text = words_of(message.get("content"))
        if message["type"] == "user":
            (transcript.system if text.startswith("<session_context>") else transcript.user)(text)
        elif message["type"] == "gemini":
            transcript.say(text)
            for call in message.get("toolCalls") or ():
                transcript.call(call["name"], call.get("args"), call.get("id"))
            for call in (call for call in message.get("toolCalls") or () if call.get("result") is not None):
                has_failed = call.get("status") in ("error", "cancelled")
                transcript.result(_response(call["result"]), call.get("id"), flagged=has_failed)
    transcript.episode.names = [label(line["sessionId"]) for line in lines if is_session(line)][:1]
    return transcript.episode


def words_of(content: Any) -> str:
    """The text in Gemini's parts, without the model's thoughts."""
    parts = content if isinstance(content, list) else [content or ""]
    return text_of([part for part in parts if isinstance(part, str) or ("text" in part and not part.get("thought"))])


def _messages(lines: list[dict[str, Any]]) -> list[dict[str, Any]]:
    by_id: dict[object, dict[str, Any]] = {}
    for line in lines:
        if "$rewindTo" in line:
            by_id = dict(takewhile(lambda item, id=line["$rewindTo"]: item[0] != id, by_id.items()))  # type: ignore[misc]
        elif isinstance(listed := (line.get("$set") or line).get("messages"), list):
            by_id = {message.get("id", number): message for number, message in enumerate(listed)}
        elif "type" in line:
            by_id[line["id"]] = line
    return list(by_id.values())


def _response(result: Any) -> str:
    parts = [part for part in (result if isinstance(result, list) else [result]) if isinstance(part, dict)]
    responses = [part["functionResponse"].get("response") or {} for part in parts if "functionResponse" in part]
    return "\n".join(
        text_of(response.get("error") or response.get("output", response)) for response in responses
    ) or words_of(result)
