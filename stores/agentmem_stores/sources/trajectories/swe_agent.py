"""SWE-agent's .traj files. `trajectory` and `history` are two views of the same steps."""

from typing import Any

from agentmem_stores.sources.trajectories.episode import Episode, Transcript, label, text_of


def read(record: dict[str, Any]) -> Episode:
    transcript = Transcript("swe-agent")
    history = [message for message in record.get("history") or () if not message.get("is_demo")]
    first = next((text_of(message["content"]) for message in history if message["role"] == "user"), "")
    transcript.system("\n".join(text_of(message["content"]) for message in history if message["role"] == "system"))
    transcript.user(first.split("ISSUE:\n", 1)[-1].split("\nINSTRUCTIONS:")[0])
    for step in record.get("trajectory") or ():
        transcript.say(text_of(step.get("thought")))
        if action := step["action"].strip():
            transcript.call(action.split()[0], {"command": action})
            transcript.result(step.get("observation"))
    if not record.get("trajectory"):
        _add_history(transcript, history)
    transcript.episode.status = label((record.get("info") or {}).get("exit_status"))
    return transcript.episode


def _add_history(transcript: Transcript, history: list[dict[str, Any]]) -> None:
    for message in history:
        if message["role"] == "assistant":
            transcript.say(text_of(message.get("thought") or message.get("content")))
            for call in message.get("tool_calls") or ():
                transcript.call(call["function"]["name"], call["function"].get("arguments"))
            if not message.get("tool_calls") and (action := (message.get("action") or "").strip()):
                transcript.call(action.split()[0], {"command": action})
        elif transcript.episode.steps:
            transcript.result(message.get("content"))
