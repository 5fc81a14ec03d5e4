"""OpenAI chat messages, with the dialects that hold calls in content blocks or in fenced code."""

import re
from collections.abc import Sequence
from typing import Any

from agentmem_stores.sources.trajectories.episode import Episode, Transcript, text_of

_FENCE = re.compile(r"```(\w*)\n(.*?)```", re.DOTALL)
_OUTPUT = re.compile(r"(?:Output|Observation):\s*(?:```\n(.*)```\s*|(.*))", re.DOTALL)
_TASK = re.compile(r"^Task: ", re.MULTILINE)


def read(record: dict[str, Any]) -> Episode:
    transcript = Transcript("openai-chat")
    response = record.get("response") if isinstance(record.get("response"), dict) else record
    replies = [choice["message"] for choice in (response or {}).get("choices") or ()][:1]
    add_messages(transcript, [*record["messages"], *replies])
    episode = transcript.episode
    if any(step.fenced for step in episode.steps):
        episode.task = _TASK.split(episode.task)[-1]  # The task follows a preamble, which may hold worked examples.
    return episode


def add_messages(transcript: Transcript, messages: Sequence[dict[str, Any]]) -> None:
    acts_in_code = not any(message.get("tool_calls") for message in messages) and any(map(_output, messages[1:]))
    for message in messages:
        output = _output(message) if acts_in_code and transcript.episode.task else None
        if output:
            transcript.result(output[1] or output[2])
        else:
            add_message(transcript, message, acts_in_code=acts_in_code)


def add_message(transcript: Transcript, message: dict[str, Any], *, acts_in_code: bool = False) -> None:
    role, content = message["role"].lower(), message.get("content")
    blocks = [block for block in content if isinstance(block, dict)] if isinstance(content, list) else []
    if role in ("system", "developer"):
        transcript.system(text_of(content))
    elif role in ("tool", "function"):
        flagged = message.get("is_error") or message.get("error") or message.get("status") == "error"
        transcript.result(content, message.get("tool_call_id", message.get("id")), flagged=flagged)
    elif role == "assistant":
        if message.get("weight") == 0:
            transcript.episode.unweighted_places.add(len(transcript.episode.steps))
        _add_reply(transcript, text_of(content), acts_in_code)
        legacy = [message["function_call"]] if message.get("function_call") else []
        for call in (message.get("tool_calls") or legacy) + [b for b in blocks if b.get("type") == "function_call"]:
            function = call.get("function") or call
            transcript.call(function.get("name"), function.get("arguments", function.get("args")), call.get("id"))
    elif role != "user":
        raise ValueError(f"a message has the unknown role {role[:40]!r}")
    elif responses := [block for block in blocks if block.get("type") == "function_response"]:
        for block in responses:
            transcript.result(block.get("content"), block.get("id"), flagged=block.get("is_error"))
    else:
        transcript.user(text_of(content))


def _add_reply(transcript: Transcript, text: str, acts_in_code: bool) -> None:
    code = _FENCE.search(text) if acts_in_code else None
    transcript.say(text[: code.start()] if code else text)
    if code:
        name = "python" if code[1].startswith("py") else "bash"
        transcript.call(name, {"code" if name == "python" else "command": code[2].strip()}, fenced=True)


def _output(message: dict[str, Any]) -> re.Match[str] | None:
    return _OUTPUT.fullmatch(text_of(message.get("content"))) if message["role"] == "user" else None
