"""A session as `opencode export` writes it."""

from typing import Any

from agentmem_stores.sources.trajectories.episode import Episode, Transcript


def is_message(item: dict[str, Any]) -> bool:
    return {"info", "parts"} <= item.keys()


def read(record: dict[str, Any]) -> Episode:
    transcript = Transcript("opencode")
    for message in record["messages"]:
        add_text = transcript.user if message["info"]["role"] == "user" else transcript.say
        for part in message["parts"]:
            # Synthetic text was inserted by opencode, such as the contents of a file that the user attached.
            if part["type"] == "text" and not (part.get("synthetic") or part.get("ignored")):
                add_text(part["text"])
            elif part["type"] == "tool":
                _add_call(transcript, part)
    return transcript.episode


def _add_call(transcript: Transcript, part: dict[str, Any]) -> None:
    state, id = part["state"], part.get("callID")
    transcript.call(part["tool"], state.get("input"), id)
    if state["status"] == "error":
        transcript.result(state["error"], id, flagged=True)
    elif state["status"] == "completed":
        transcript.result(state["output"], id, exit_code=(state.get("metadata") or {}).get("exit"))
