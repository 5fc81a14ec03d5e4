"""smolagents: the steps of an agent's memory, or the messages that it sends to its model."""

import ast
import re
from typing import Any

from agentmem_stores.sources.trajectories.episode import Episode, Transcript, text_of

_TASK, _CALLING, _OBSERVATION = "New task:\n", "Calling tools:\n", "Observation:\n"
_ERROR = re.compile(r"^(?:Call id: \S+\n)?Error:\n", re.MULTILINE)
_RETRY = "\nNow let's retry:"
_MAX_CALL_CHARACTERS = 200_000


def is_step(item: dict[str, Any]) -> bool:
    return {"step_number", "observations"} <= item.keys()


def is_log(messages: list[dict[str, Any]]) -> bool:
    texts = [text_of(message.get("content")) for message in messages]
    return any(text.startswith(_TASK) for text in texts[:2]) and any(_CALLING in text for text in texts)


def read_steps(record: dict[str, Any]) -> Episode:
    transcript = Transcript("smolagents")
    for step in record["steps"]:
        if is_step(step):
            _add_step(transcript, step)
        elif "task" in step:
            transcript.user(text_of(step["task"]))
    return transcript.episode


def read_messages(record: dict[str, Any]) -> Episode:
    """Read the messages of a run.

    Before it sends them, smolagents turns its two tool roles into assistant and user, and merges neighbours.
    """
    transcript = Transcript("smolagents")
    for message in record["messages"]:
        role, text = message["role"], text_of(message.get("content"))
        if role == "system":
            transcript.system(text)
        elif role in ("assistant", "tool-call"):
            words, _, calls = text.partition(_CALLING)
            transcript.say(words.partition("<code>")[0])
            _add_calls(transcript, _literal(calls) if calls else [])
        elif error := _ERROR.match(text) or (_RETRY in text and _ERROR.search(text)):
            transcript.result(text[error.end() :].partition(_RETRY)[0], flagged=True)
        elif text.startswith(_OBSERVATION):
            transcript.result(text.removeprefix(_OBSERVATION))
        else:
            transcript.user(text.removeprefix(_TASK))
    return transcript.episode


def _add_step(transcript: Transcript, step: dict[str, Any]) -> None:
    """A step has one observation for all its calls."""
    transcript.say(text_of(step.get("model_output")).partition("<code>")[0])
    _add_calls(transcript, step.get("tool_calls") or [])
    if error := step.get("error"):
        transcript.result(error["message"], flagged=True)
    elif step.get("tool_calls"):
        transcript.result(step["observations"])


def _add_calls(transcript: Transcript, calls: list[dict[str, Any]]) -> None:
    for call in calls:
        name, arguments = call["function"]["name"], call["function"].get("arguments")
        transcript.call(name, {"code": arguments} if name == "python_interpreter" else arguments)


def _literal(text: str) -> Any:
    """The calls are printed as a Python list, and not as JSON."""
    if len(text) > _MAX_CALL_CHARACTERS:
        raise ValueError(f"a step's calls are over the limit of {_MAX_CALL_CHARACTERS:,} characters")
    try:
        return ast.literal_eval(text.strip())
    except (SyntaxError, MemoryError, ValueError) as error:
        raise ValueError("the text after `Calling tools:` is no list of calls") from error
