"""The samples of an Inspect log in JSON. A sample's `target` is its answer key, and is never read."""

from typing import Any

from agentmem_stores.sources.trajectories.episode import Episode, Transcript, label, outcome_of, text_of

_GRADES = {"C": 1, "I": 0, "P": 0.5, "N": 0}


def is_sample(record: dict[str, Any]) -> bool:
    return {"epoch", "target", "messages"} <= record.keys()


def read(record: dict[str, Any]) -> Episode:
    transcript, attachments = Transcript("inspect"), record.get("attachments") or {}

    def resolved(value: Any) -> Any:
        """Look up an attachment. Inspect stores a long text once, and refers to it from the messages."""
        is_attached = isinstance(value, str) and value.startswith("attachment://")
        return attachments.get(value.removeprefix("attachment://"), value) if is_attached else value

    for message in record["messages"]:
        role, content = message["role"], message.get("content")
        parts = [p["text"] for p in content if p["type"] == "text"] if isinstance(content, list) else [content]
        text = "\n".join(text_of(resolved(part)) for part in parts)
        if role == "tool":
            error = message.get("error")
            transcript.result(error["message"] if error else text, message.get("tool_call_id"), flagged=bool(error))
        else:
            {"system": transcript.system, "user": transcript.user, "assistant": transcript.say}[role](text)
        for call in message.get("tool_calls") or ():
            transcript.call(call["function"], {k: resolved(v) for k, v in call["arguments"].items()}, call.get("id"))
    episode = transcript.episode
    episode.task_id, episode.trial, episode.domain = (
        label(record["id"]),
        label(record["epoch"]),
        label(record.get("domain")),
    )
    if value := next(([score["value"]] for score in (record.get("scores") or {}).values()), None):
        episode.outcome = outcome_of(_GRADES.get(value[0]) if isinstance(value[0], str) else value[0])
    episode.status = f"error: {record['error'].get('message')}" if record.get("error") else ""
    return episode
