"""ShareGPT conversations. Calls have no ids, so results pair with them by order."""

import re
from typing import Any

from agentmem_stores.sources.trajectories.episode import Episode, Transcript, parsed, text_of

_TAGGED = re.compile(r"<(tool_call|tool_response|think)>(.*?)(?:</\1>|\Z)", re.DOTALL)


def read(record: dict[str, Any]) -> Episode:
    transcript = Transcript("sharegpt")
    transcript.system(text_of(record.get("system")))
    for turn in record["conversations"]:
        speaker, text = turn["from"].lower(), text_of(turn["value"])
        tagged = _TAGGED.findall(text)
        if speaker == "system":
            transcript.system(text)
        elif speaker in ("function_call", "tool_call"):
            _add_calls(transcript, text)
        elif speaker in ("gpt", "assistant"):
            transcript.say(_TAGGED.sub("", text))
            for body in (body for tag, body in tagged if tag == "tool_call"):
                _add_calls(transcript, body)
        elif (results := [body.strip() for tag, body in tagged if tag == "tool_response"]) or speaker in _TOOLS:
            for result in results or [text]:
                transcript.result(result)
        elif speaker in ("human", "user"):
            transcript.user(text)
        else:
            raise ValueError(f"a turn is from the unknown speaker {speaker[:40]!r}")
    return transcript.episode


_TOOLS = ("observation", "tool", "function_response")


def _add_calls(transcript: Transcript, text: str) -> None:
    value = parsed(text)
    for call in value if isinstance(value, list) else [value]:
        if isinstance(call, dict):
            transcript.call(call.get("name"), call.get("arguments"))
        else:  # The model wrote broken JSON.
            transcript.say(text)
