"""The Agent Trajectory Interchange Format. A call and its result share a step."""

from typing import Any

from agentmem_stores.sources.trajectories.episode import Episode, Transcript, text_of


def read(record: dict[str, Any]) -> Episode:
    transcript = Transcript("atif")
    for step in record["steps"]:
        text = text_of(step.get("message"))
        if step["source"] == "system":
            transcript.system(text)
        elif step["source"] == "user":
            transcript.user(text)
        elif not step.get("is_copied_context"):
            transcript.say(text)
            for call in step.get("tool_calls") or ():
                transcript.call(call.get("function_name"), call.get("arguments"), call.get("tool_call_id"))
            for result in (step.get("observation") or {}).get("results") or ():
                transcript.result(result.get("content"), result.get("source_call_id"))
    return transcript.episode
