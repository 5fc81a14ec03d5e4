"""mini-swe-agent's trajectories. Its one tool is bash, called as a tool or in a fenced block."""

import re
from typing import Any

from agentmem_stores.sources.trajectories.episode import Episode, Transcript, label, text_of
from agentmem_stores.sources.trajectories.openai_chat import add_message

RETURN_CODE = re.compile(r"<returncode>(-?\d{1,9})</returncode>\s*")


def read(record: dict[str, Any]) -> Episode:
    transcript = Transcript("mini-swe-agent")
    episode = transcript.episode
    episode.status = label((record.get("info") or {}).get("exit_status"))
    for message in record["messages"]:
        role, text, extra = message["role"], text_of(message.get("content")), message.get("extra") or {}
        if role == "exit":
            episode.status = episode.status or label(extra.get("exit_status"))
        elif role == "user" and not episode.task:
            transcript.user(_task(text))
        elif role in ("user", "tool"):
            code = RETURN_CODE.search(text)
            output = text.partition("<output>\n")[2].rpartition("</output>")[0] if "<output>\n" in text else text
            exit_code = extra.get("returncode", code and int(code[1]))
            transcript.result(output, message.get("tool_call_id"), exit_code=exit_code)
        else:
            add_message(transcript, message, acts_in_code=not message.get("tool_calls"))
    return episode


def _task(prompt: str) -> str:
    """The task in a prompt, without the template around it that all tasks share."""
    for opening in ("Consider the following PR description:", "Please solve this issue:"):
        prompt = prompt.split(opening, 1)[-1]
    return prompt.split("</pr_description>")[0].split("\nYou can execute bash commands")[0]
