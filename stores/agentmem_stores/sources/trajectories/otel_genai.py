"""One trace in OpenTelemetry's GenAI conventions. Model spans repeat the history, so only tool spans are calls."""

from collections.abc import Sequence
from typing import Any

from agentmem_stores.sources.trajectories import gemini_cli, langchain
from agentmem_stores.sources.trajectories.episode import Episode, Transcript, parsed, text_of
from agentmem_stores.sources.trajectories.spans import LANGFUSE, Span, numbered

# LangSmith, Google ADK and Langfuse each put a span's whole input into one attribute.
_INPUTS = ("gen_ai.prompt", "gcp.vertex.agent.llm_request", f"{LANGFUSE}input")
_ARGUMENTS = ("gen_ai.tool.call.arguments", "gen_ai.tool.args", "gcp.vertex.agent.tool_call_args", *_INPUTS)
_RESULTS = (
    "gen_ai.tool.call.result",
    "gen_ai.output",
    "gcp.vertex.agent.tool_response",
    "gen_ai.completion",
    f"{LANGFUSE}output",
)


def read(spans: Sequence[Span]) -> Episode:
    is_langfuse = any(f"{LANGFUSE}type" in span.attributes for span in spans)
    transcript, last_reply = Transcript("langfuse" if is_langfuse else "otel-genai"), ""
    for number, span in enumerate(spans):
        fields = span.attributes
        if _is_tool(span):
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
            if text != last_reply:  # Several layers may log the same reply.
                transcript.say(last_reply := text)
    inputs = [
        parsed(s.attributes[name]) for s in spans if not _is_tool(s) for name in _INPUTS if s.attributes.get(name)
    ]
    episode = transcript.episode
    episode.task = episode.task or next(filter(None, [*map(_first_user_turn, inputs), *map(_lone_text, inputs)]), "")
    return episode


def _is_tool(span: Span) -> bool:
    fields = span.attributes
    return fields.get("gen_ai.operation.name") == "execute_tool" or fields.get(f"{LANGFUSE}type") in ("tool", "TOOL")


def _first_user_turn(value: Any) -> str:
    listed = value.get("messages") or value.get("contents") if isinstance(value, dict) else value
    for entry in listed if isinstance(listed, list) else ():
        for message in (m for m in (entry if isinstance(entry, list) else [entry]) if isinstance(m, dict)):
            message = langchain.as_chat_message(message) if langchain.is_message(message) else message
            if message.get("role") == "user":
                return (text_of(message.get("content")) or gemini_cli.words_of(message.get("parts"))).strip()
    return ""


def _lone_text(value: Any) -> str:
    """The text of a chain's input that has a single value, such as {"question": "..."}."""
    texts = [*value.values()] if isinstance(value, dict) else [value]
    return texts[0].strip() if len(texts) == 1 and isinstance(texts[0], str) else ""


def _messages(fields: dict[str, Any], name: str, prefix: str) -> list[tuple[str, str]]:
    listed = parsed(fields.get(name))
    messages = listed if isinstance(listed, list) else numbered(fields, prefix)
    return [(message.get("role", ""), _text(message)) for message in messages]


def _text(message: dict[str, Any]) -> str:
    return text_of(
        [part for part in message.get("parts") or () if part.get("type") == "text"] or message.get("content")
    )
