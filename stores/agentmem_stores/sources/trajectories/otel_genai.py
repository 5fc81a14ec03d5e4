"""One trace in OpenTelemetry's GenAI conventions. Model spans repeat the history, so only tool spans are calls."""

from collections.abc import Sequence
from typing import Any

from agentmem_stores.sources.trajectories.episode import Episode, Transcript, parsed, text_of
from agentmem_stores.sources.trajectories.spans import Span, numbered

_ARGUMENTS = ("gen_ai.tool.call.arguments", "gen_ai.tool.args", "gcp.vertex.agent.tool_call_args")
_RESULTS = ("gen_ai.tool.call.result", "gen_ai.output", "gcp.vertex.agent.tool_response")


def read(spans: Sequence[Span]) -> Episode:
    transcript, said = Transcript("otel-genai"), ""
    for number, span in enumerate(spans):
        fields = span.attributes
        if fields.get("gen_ai.operation.name") == "execute_tool":
            arguments, result = (
                next((fields[n] for n in names if n in fields), None) for names in (_ARGUMENTS, _RESULTS)
            )
            transcript.call(fields.get("gen_ai.tool.name") or span.name.split()[-1], arguments, number)
            transcript.result(result or span.error, number, flagged=span.error is not None)
            continue
        for role, text in (
            [] if transcript.episode.task else _messages(fields, "gen_ai.input.messages", "gen_ai.prompt")
        ):
            if role in ("system", "user"):
                getattr(transcript, role)(text)
        for _, text in _messages(fields, "gen_ai.output.messages", "gen_ai.completion"):
            if text != said:  # several layers may log one reply
                transcript.say(said := text)
    return transcript.episode


def _messages(fields: dict[str, Any], name: str, prefix: str) -> list[tuple[str, str]]:
    listed = parsed(fields.get(name))
    messages = listed if isinstance(listed, list) else numbered(fields, prefix)
    return [(message.get("role", ""), _text(message)) for message in messages]


def _text(message: dict[str, Any]) -> str:
    return text_of(
        [part for part in message.get("parts") or () if part.get("type") == "text"] or message.get("content")
    )
