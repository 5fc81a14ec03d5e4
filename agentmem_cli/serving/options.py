"""The fields of a chat completion request that say how to decode."""

import json
from dataclasses import dataclass, replace
from typing import Any

from agentmem_cli.serving.messages import OUR_FIELDS, TOOL_FIELDS
from agentmem_compilers.agent.jobs import Sampling
from agentmem_compilers.agent.setup import AgentSetup
from agentmem_compilers.models.decoding.grammar import require_schema
from agentmem_compilers.models.generator import SAMPLING_FIELDS
from agentmem_compilers.models.settings import require_range
from agentmem_stores.errors import InputError

_NUMBERS = [name for name in SAMPLING_FIELDS if name != "top_k"]
_USED = ("messages", "stream", "stream_options", "temperature", "seed", "stop", "response_format", "top_k", *_NUMBERS)
_LIMITS = ("max_completion_tokens", "max_tokens")
_WITHOUT_EFFECT = (
    *("model", "user", "user_id", "metadata", "safety_identifier", "prompt_cache_key", "prompt_cache_retention"),
    *("store", "service_tier"),
)
# Clients send these fields by default. Each is accepted only at the value that changes nothing.
_NEUTRAL: dict[str, object] = {"n": 1, "logit_bias": {}, "logprobs": False, "top_logprobs": 0, "modalities": ["text"]}
_MAX_STOPS, _MAX_STOP_CHARACTERS = 16, 256


@dataclass(frozen=True)
class ChatOptions:
    sampling: Sampling
    max_tokens: int
    stops: list[str]
    stream: bool
    stream_usage: bool


def options_of(body: dict[str, Any], setup: AgentSetup) -> ChatOptions:
    given = {name: value for name, value in body.items() if value is not None}
    for name, value in given.items():
        if name not in (*_USED, *_LIMITS, *_WITHOUT_EFFECT, *OUR_FIELDS, *TOOL_FIELDS) and _NEUTRAL.get(name) != value:
            allowed = f" except as {json.dumps(_NEUTRAL[name])}" if name in _NEUTRAL else ""
            raise InputError(f"{name[:100]} is not supported{allowed}; serve --base-url passes it to your own server")

    def field(name: str, kinds: Any, what: str, default: Any) -> Any:
        if name in given and type(given[name]) not in kinds:
            raise InputError(f"{name} must be {what}")
        return given.get(name, default)

    limit = next((name for name in _LIMITS if name in given), _LIMITS[0])
    max_tokens = field(limit, [int], "a whole number", setup.decoding.max_new_tokens)
    temperature = field("temperature", [int, float], "a number", setup.decoding.temperature)
    # A team was checked to fit the context only at the server's own token limit, so a request may not exceed that.
    require_range(limit, max_tokens, 1, setup.decoding.max_new_tokens if setup.team else 1_000_000)
    require_range("temperature", temperature, 0, 10)
    seed, stops = field("seed", [int], "a whole number", None), field("stop", [str, list], "text or a list", [])
    stops = [stops] if isinstance(stops, str) else stops
    if len(stops) > _MAX_STOPS or not all(
        isinstance(stop, str) and 0 < len(stop) <= _MAX_STOP_CHARACTERS for stop in stops
    ):
        raise InputError(f"stop takes up to {_MAX_STOPS} texts of 1 to {_MAX_STOP_CHARACTERS} characters")
    schema = _schema(field("response_format", [dict], "an object", {"type": "text"}))
    sampling_fields = {name: field(name, [int, float], "a number", getattr(Sampling, name)) for name in _NUMBERS}
    top_k = field("top_k", [int], "a whole number", 0)
    sampling_fields["top_k"] = 0 if top_k == -1 else top_k  # vLLM's spelling of no limit
    replace(setup.decoding, **sampling_fields)  # checks their ranges
    sampling = Sampling(
        temperature, seed % 2**32 if temperature and seed is not None else None, schema, **sampling_fields
    )
    usage = field("stream_options", [dict], "an object", {}).get("include_usage")
    return ChatOptions(sampling, max_tokens, stops, field("stream", [bool], "true or false", False), bool(usage))


def _schema(form: dict[str, Any]) -> str | None:
    if form.get("type") == "text":
        return None
    named = form.get("json_schema") if form.get("type") == "json_schema" else None
    schema = (
        {"type": "object"} if form.get("type") == "json_object" else isinstance(named, dict) and named.get("schema")
    )
    if not isinstance(schema, dict):
        raise InputError("response_format must have the type text, json_object, or json_schema with a schema")
    require_schema(text := json.dumps(schema))
    return text
