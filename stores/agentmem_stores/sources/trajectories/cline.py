"""Cline's api_conversation_history.json: Anthropic messages with calls that may be XML and results as user turns."""

import re
from collections.abc import Iterator
from typing import Any

from agentmem_stores.sources.trajectories.episode import CALL, Episode, Transcript, text_of

_HARNESS = ("<environment_details>", "[ERROR] You did not use a tool", "[TASK RESUMPTION]", "# task_progress", "# TODO")
_RESULT = re.compile(r"\[\w+[^\0]{0,2000}?\] Result:\s*")
_EXIT_CODE = re.compile(
    r"Command (?:failed with exit code |executed successfully \(exit code )(-?\d+)\)?\.\s*(?:Output:)?"
)
_FAILED, _DENIED = "The tool execution failed with the following error:", "The user denied this operation"
_ASKING_THE_USER = ("attempt_completion", "ask_followup_question", "plan_mode_respond")
_OPENING_TAG = re.compile(r"<(\w{1,64})>")


def is_log(messages: list[dict[str, Any]]) -> bool:
    opening = "\n".join(text_of(message.get("content")) for message in messages[:2])
    return "<task>" in opening and "<environment_details>" in opening


def read(record: dict[str, Any]) -> Episode:
    transcript = Transcript("cline")
    for message in record["messages"]:
        content = message.get("content")
        blocks = content if isinstance(content, list) else [{"type": "text", "text": text_of(content)}]
        if message["role"] == "assistant":
            _add_reply(transcript, blocks)
        elif message["role"] == "user":
            _add_results(transcript, blocks)
    return transcript.episode


def _add_reply(transcript: Transcript, blocks: list[dict[str, Any]]) -> None:
    text = text_of([block for block in blocks if block.get("type") == "text"]).strip()
    calls = [(block["name"], block.get("input"), block.get("id")) for block in blocks if block["type"] == "tool_use"]
    last = None if calls else re.search(r"</(\w{1,64})>$", text[-70:])
    if last and last[1] != "thinking" and (start := text.find(f"<{last[1]}>")) >= 0:
        calls, text = [(last[1], dict(_elements(text[start + 1 :])), None)], text[:start]
    transcript.say(text)
    for call in calls:
        transcript.call(*call)


def _add_results(transcript: Transcript, blocks: list[dict[str, Any]]) -> None:
    for block in (block for block in blocks if block.get("type") == "tool_result"):
        _add_result(transcript, text_of(block.get("content")), block.get("tool_use_id"))
    texts = (block["text"].partition("<environment_details>")[0] for block in blocks if block.get("type") == "text")
    text = "\n".join(text for text in texts if not text.lstrip().startswith(_HARNESS)).strip()
    if _RESULT.match(text):
        _add_result(transcript, text, None)
    else:
        transcript.user(text.removeprefix("<task>").partition("</task>")[0])


def _add_result(transcript: Transcript, text: str, id: object) -> None:
    """Add a tool's result, and the user's reply if the result holds one.

    Tags such as <feedback> count only if the user was asked or refused, since a file may hold the same tags.
    """
    text = text[header.end() :] if (header := _RESULT.match(text)) else text
    last_call = next((step.name for step in reversed(transcript.episode.steps) if step.kind == CALL), "")
    if status := _EXIT_CODE.match(text):
        transcript.result(text[status.end() :].strip(), id, exit_code=int(status[1]))
    elif text.startswith(_FAILED):
        transcript.result(dict(_elements(text)).get("error", text), id, flagged=True)
    else:
        transcript.result(text, id, flagged=text.startswith(_DENIED))
    if last_call in _ASKING_THE_USER or text.startswith(_DENIED):
        for name, words in _elements(text):
            if name in ("feedback", "answer", "user_message"):
                transcript.user(words)


def _elements(text: str) -> Iterator[tuple[str, str]]:
    """Yield the name and content of each top-level element. The contents are unescaped, so XML parsers fail."""
    position = 0
    while (tag := _OPENING_TAG.search(text, position)) and (end := text.find(f"</{tag[1]}>", tag.end())) >= 0:
        yield tag[1], text[tag.end() : end].strip()
        position = end
