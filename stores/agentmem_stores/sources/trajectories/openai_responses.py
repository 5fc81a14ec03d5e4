"""OpenAI Responses items, as requests, NeMo Gym rollouts and Codex rollouts hold them."""

import re
from typing import Any

from agentmem_stores.sources.trajectories.episode import Episode, Transcript, text_of
from agentmem_stores.sources.trajectories.failures import status_fields
from agentmem_stores.sources.trajectories.openai_chat import add_message

CALLS = ("function_call", "custom_tool_call")
RESULTS = ("function_call_output", "custom_tool_call_output")
_INJECTED = ("<environment_context>", "<user_instructions>", "# AGENTS.md instructions")
_CODEX_FAILURES = ("apply_patch verification failed", "failed to parse function arguments", "exec command rejected")
_CODEX_HEADER = re.compile(r"(?:Exit code|Chunk ID|Wall time): .*\n(?:[A-Z].{0,200}\n){0,6}?Output:\n?")
_EXIT_CODE = re.compile(r"^(?:Exit code:|Process exited with code) (-?\d{1,9})$", re.MULTILINE)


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
            output, exit_code = _unwrapped(text_of(item.get("output")))
            transcript.result(
                output, item.get("call_id"), flagged=output.startswith(_CODEX_FAILURES), exit_code=exit_code
            )
        elif item.get("role") == "user" and text_of(item.get("content")).startswith(_INJECTED):
            transcript.system(text_of(item["content"]))
        elif "role" in item:
            add_message(transcript, item)
    return transcript.episode


def _unwrapped(output: str) -> tuple[str, object]:
    """A command's output and exit code. Codex writes them as JSON, or under one of two headers."""
    if header := _CODEX_HEADER.match(output):
        code = _EXIT_CODE.search(header[0])
        return output[header.end() :], code and int(code[1])
    fields = status_fields(output)
    if isinstance(metadata := fields.get("metadata"), dict) and "exit_code" in metadata:
        return text_of(fields.get("output")), metadata["exit_code"]
    return output, None
