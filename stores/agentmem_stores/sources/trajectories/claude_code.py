"""Claude Code transcripts: one event a line, of which some wrap an Anthropic message."""

import re
from typing import Any

from agentmem_stores.sources.trajectories.anthropic import add_message
from agentmem_stores.sources.trajectories.episode import Episode, Transcript, label

_COMMAND = re.compile(r"<command-(?:name|args)>([^<]*)<")
_HARNESS = ("<local-command-", "<system-reminder>", "Caveat: The messages below")


def is_event(item: dict[str, Any]) -> bool:
    return "sessionId" in item and "uuid" in item and "message" in item


def read(record: dict[str, Any]) -> Episode:
    transcript = Transcript("claude-code")
    lines = {line["uuid"]: line for line in record["events"] if is_event(line)}.values()  # Resuming repeats lines.
    # In a sub-agent's file every line is a sidechain, and the sub-agent's prompt counts as the task.
    has_main_thread = not all(line.get("isSidechain") for line in lines)
    command = ""  # A slash command counts as a request only if the agent answers it, unlike /clear or /model.
    for line in lines:
        role, content = line.get("type"), line["message"].get("content")
        if role not in ("user", "assistant"):
            continue
        if role == "user":
            is_aside = (
                line.get("isMeta") or line.get("isCompactSummary") or (has_main_thread and line.get("isSidechain"))
            )
            if isinstance(content, str) and content.startswith("<command-"):
                command = " ".join(_COMMAND.findall(content))
                continue
            if is_aside or (isinstance(content, str) and content.startswith(_HARNESS)):
                role = "system"
        if role == "assistant":
            transcript.user(command)
        command = command if role == "system" else ""
        add_message(transcript, role, content)
    transcript.episode.names = list(dict.fromkeys(label(line["sessionId"]) for line in lines))
    return transcript.episode
