"""OpenAI Responses items, as requests, NeMo Gym rollouts and Codex rollouts hold them."""

from typing import Any

from agentmem_stores.sources.trajectories.episode import Episode, Transcript, text_of
from agentmem_stores.sources.trajectories.openai_chat import add_message

CALLS = ("function_call", "custom_tool_call")
RESULTS = ("function_call_output", "custom_tool_call_output")
_INJECTED = ("<environment_context>", "<user_instructions>", "# AGENTS.md instructions")


def read(record: dict[str, Any]) -> Episode:
    transcript = Transcript("openai-responses")
    request, response = record.get("responses_create_params") or record, record.get("response") or record
    transcript.system(text_of(request.get("instructions")))
    if isinstance(given := request.get("input") or [], str):
        given = [{"role": "user", "content": given}]
    for item in [*given, *(response.get("output") or ())]:
        item = item["payload"] if item.get("type") == "response_item" else item
        if item.get("type") in CALLS:
            transcript.call(item.get("name"), item.get("arguments", item.get("input")), item.get("call_id"))
        elif item.get("type") in RESULTS:
            transcript.result(item.get("output"), item.get("call_id"))
        elif item.get("role") == "user" and text_of(item.get("content")).startswith(_INJECTED):
            transcript.system(text_of(item["content"]))
        elif "role" in item:
            add_message(transcript, item)
    return transcript.episode
