"""One trace in OpenInference's conventions."""

from collections.abc import Sequence
from typing import Any

from agentmem_stores.sources.trajectories.episode import Episode, Transcript, text_of
from agentmem_stores.sources.trajectories.spans import Span, numbered

KIND = "openinference.span.kind"


def read(spans: Sequence[Span]) -> Episode:
    transcript = Transcript("openinference")
    root = next((span.attributes for span in spans if span.attributes.get(KIND) == "AGENT"), {})
    transcript.user(text_of(root.get("input.value")))
    for number, span in enumerate(spans):
        fields = span.attributes
        if fields.get(KIND) == "TOOL":
            transcript.call(fields.get("tool.name") or span.name, fields.get("input.value"), number)
            transcript.result(fields.get("output.value") or span.error, number, flagged=span.error is not None)
        for role, text in _messages(fields, "llm.input_messages"):
            if role == "system" or (role == "user" and not transcript.episode.task):
                getattr(transcript, role)(text)
        for _, text in _messages(fields, "llm.output_messages"):
            transcript.say(text)
    if not any(span.attributes.get(KIND) == "LLM" for span in spans):
        transcript.say(text_of(root.get("output.value")))
    return transcript.episode


def _messages(fields: dict[str, Any], prefix: str) -> list[tuple[str, str]]:
    return [(message.get("message.role", ""), _text(message)) for message in numbered(fields, prefix)]


def _text(message: dict[str, Any]) -> str:
    parts = [part.get("message_content.text", "") for part in numbered(message, "message.contents")]
    return text_of(message.get("message.content") or parts)
