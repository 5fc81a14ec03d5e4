"""Extracts trace spans from their envelopes: flat lists, OTLP, Tempo, Jaeger and Phoenix tables."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from agentmem_stores.sources.trajectories.episode import label

ENVELOPES = ("resourceSpans", "batches", "scopeSpans", "instrumentationLibrarySpans", "spans", "observations")
LANGFUSE = "langfuse.observation."
_KEPT = (
    "gen_ai.",
    "gcp.vertex.agent.tool_",
    "gcp.vertex.agent.llm_request",
    LANGFUSE,
    "openinference.",
    "llm.input_m",
    "llm.output_m",
    "tool.",
    "input.",
    "output.",
)


@dataclass(frozen=True)
class Span:
    """`error` is None unless the span failed."""

    trace: str
    name: str
    start: tuple[int, str]
    attributes: dict[str, Any]
    error: str | None


def is_span(item: dict[str, Any]) -> bool:
    has_id = any(name in item for name in ("span_id", "spanId", "spanID", "context.span_id", "context"))
    return _is_observation(item) or (has_id and any(name == "tags" or name.startswith("attributes") for name in item))


def is_envelope(item: dict[str, Any]) -> bool:
    traces = item.get("data")
    inner = [trace for trace in traces if isinstance(trace, dict)] if isinstance(traces, list) else []
    return any("spans" in trace or _is_observation(trace) for trace in inner) or any(
        isinstance(item.get(name), list) for name in ENVELOPES
    )


def spans_in(item: dict[str, Any]) -> Iterator[Span]:
    if not is_envelope(item):
        yield _observation(item) if _is_observation(item) else _span(item)
        return
    for name in (*ENVELOPES, "data"):
        for inner in item.get(name) or ():
            if name == "spans" or is_envelope(inner) or _is_observation(inner):
                yield from spans_in(inner)


def numbered(attributes: dict[str, Any], prefix: str) -> list[dict[str, Any]]:
    """The items of a list that was flattened to `prefix.N.name`."""
    items: dict[int, dict[str, Any]] = {}
    for key, value in attributes.items():
        if key.startswith(prefix) and (match := re.fullmatch(r"\.(\d{1,9})\.(.+)", key[len(prefix) :])):
            items.setdefault(int(match[1]), {})[match[2]] = value
    return [items[number] for number in sorted(items)]


def _is_observation(item: dict[str, Any]) -> bool:
    """Whether the item is an observation, which is Langfuse's name for a span in its API and its exports."""
    return {"type", "level"} <= item.keys() and ("traceId" in item or "trace_id" in item)


def _observation(item: dict[str, Any]) -> Span:
    """Convert an observation, giving it the attributes that Langfuse sends for it over OpenTelemetry."""
    attributes = {f"{LANGFUSE}{name}": item.get(name) for name in ("type", "input", "output")}
    error = label(_first(item, "statusMessage", "status_message")) if item["level"] == "ERROR" else None
    start = 0, label(_first(item, "startTime", "start_time"))
    return Span(label(_first(item, "traceId", "trace_id")), label(item.get("name")), start, attributes, error)


def _span(item: dict[str, Any]) -> Span:
    attributes = _attributes(item.get("attributes") or item.get("tags") or {})
    attributes |= {key.removeprefix("attributes."): v for key, v in item.items() if key.startswith("attributes.")}
    fields = (item.get("context") or {}) | item
    trace = _first(fields, "trace_id", "traceId", "traceID", "context.trace_id")
    start = label(_first(fields, "start_time", "startTimeUnixNano", "startTime"))
    status = (
        raw_status
        if isinstance(raw_status := item.get("status"), dict)
        else {"code": raw_status or item.get("status_code")}
    )
    code = label(_first(status, "code", "status_code") or attributes.get("otel.status_code")).upper()
    failed = code.endswith("ERROR") or code == "2" or attributes.get("error") is True or "error.type" in attributes
    events = (_attributes(event.get("attributes") or {}) for event in item.get("events") or ())
    exception = next(filter(None, (event.get("exception.message") for event in events)), None)
    message = _first(status, "message", "description") or attributes.get("otel.status_description")
    if attributes.get(f"{LANGFUSE}level") == "ERROR":
        failed, message = True, message or attributes.get(f"{LANGFUSE}status_message")
    return Span(
        f"{trace:032x}" if isinstance(trace, int) else label(trace),
        label(_first(item, "name", "operationName")),
        (int(start) if start.isdecimal() else 0, start),
        {key: value for key, value in attributes.items() if key.startswith(_KEPT) and value is not None},
        label(exception or message or attributes.get("error.type")) if failed or exception else None,
    )


def _attributes(given: Any) -> dict[str, Any]:
    if isinstance(given, dict):
        return dict(given)
    values = ((pair["key"], pair.get("value")) for pair in given)
    return {key: next(iter(value.values()), None) if isinstance(value, dict) else value for key, value in values}


def _first(fields: dict[str, Any], *names: str) -> Any:
    return next((fields[name] for name in names if fields.get(name) is not None), None)
