"""The grammar of a reply that may call tools, in llguidance's dialect of Lark."""

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any

from agentmem_compilers.models.llm.calling.forms import PLAIN, CallForm
from agentmem_compilers.progress import Note, Progress
from agentmem_stores.errors import InputError
from agentmem_stores.sources.tools.definitions import MAX_TOOLS, REQUIRED, Tool, Toolset, read_tools
from agentmem_stores.sources.tools.schemas import Schema, resolved, rewritten

# Free whitespace lets a weak model write spaces until its tokens run out.
JSON_LAYOUT: Any = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}

UNICODE_ESCAPES = {"json_allow_general_unicode_escapes": True}

_MAX_UNORDERED_KEYS = 64  # the width of a parametric rule's bit mask
_ANY_TEXT = "/(?s:.*)/"
_LOCAL_TIMES = {
    "date-time": r"^[0-9]{4}-[01][0-9]-[0-3][0-9][T ][0-2][0-9]:[0-5][0-9](:[0-6][0-9](\.[0-9]+)?)?(Z|[+-][0-9:]{5})?$",
    "time": r"^[0-2][0-9]:[0-5][0-9](:[0-6][0-9](\.[0-9]+)?)?(Z|[+-][0-9:]{5})?$",
}
_ENFORCED_FORMATS = ("date", "duration", "email", "hostname", "ipv4", "ipv6", "uuid", "uri")
_UNENFORCED_KEYWORDS = (
    *("uniqueItems", "propertyNames", "not", "if", "then", "else", "contains", "minContains", "maxContains"),
    *("dependencies", "dependentRequired", "dependentSchemas", "unevaluatedItems", "unevaluatedProperties"),
)
_TRIED_ALONE = ("pattern", "patternProperties", "multipleOf", "minProperties", "maxProperties")
_SHAPING_KEYWORDS = ("anyOf", "oneOf", "allOf", "patternProperties", "minProperties", "maxProperties")


@dataclass(frozen=True)
class Enforceable:
    """The part of a tool's schema that a grammar can enforce. `loosened` names the constraints that it cannot."""

    schema: Schema
    loosened: tuple[str, ...]


@lru_cache(MAX_TOOLS)
def enforceable(tool: Tool) -> Enforceable:
    """Raises InputError if no reply could satisfy the schema."""
    loosened: list[str] = []
    schema = _closed(rewritten(tool.parameters, lambda subschema: _loosened(subschema, loosened)))
    if problem := _grammar_error(f"start: {_json_rule(schema, schema)}"):
        raise InputError(f"the schema of {tool.name} is broken: {problem}")
    return Enforceable(schema, tuple(dict.fromkeys(loosened)))


def reply_grammar(toolset: Toolset, form: CallForm, token_ids: Mapping[str, int], schema: str | None = None) -> str:
    """The grammar of a reply that is words, calls, or words and then calls.

    `token_ids` has the model's control tokens. With a `schema`, the words must be JSON that matches it.
    """

    def literal(text: str) -> str:
        pieces = re.split(f"({'|'.join(map(re.escape, token_ids)) or '(?!)'})", text)
        return " ".join(f"<[{token_ids[p]}]>" if p in token_ids else json.dumps(p) for p in pieces if p) or '""'

    tools, marker = toolset.allowed, literal(form.marker)
    words = schema_rule(schema) if schema else "TEXT"
    if not tools:
        # Without this, a model that was trained to call would spell out half a marker.
        unmarked = f"{_ANY_TEXT} & ~({_ANY_TEXT} {json.dumps(form.marker.rstrip('>'))} {_ANY_TEXT})"
        return f"start: {words}\nTEXT: {unmarked} & ~({json.dumps(form.marker[0])} {_ANY_TEXT})"
    more = f"({literal(form.separator)} call)*" if toolset.parallel and form.separator and not toolset.forced else ""
    rules = [
        f"calls: {literal(form.opening.removeprefix(form.marker))} call {more} {literal(form.closing)}",
        "call: " + " | ".join(f"{literal(tool.name + form.middle)} tool{n}" for n, tool in enumerate(tools)),
        *(rule for n, tool in enumerate(tools) for rule in _argument_rules(f"tool{n}", enforceable(tool).schema)),
        f"TEXT: {_ANY_TEXT}",
    ]
    if toolset.choice == REQUIRED:
        start = f"start: {marker} calls"
    elif schema:
        start = f"start: {words} | {marker} calls"
    elif form.marker in token_ids:
        start = f"start: TEXT | TEXT? {marker} calls"
    else:  # a lazy rule ends at the first marker, so that whatever follows one is a call
        start = f"start: TEXT | marked calls\nmarked[lazy]: TEXT {marker}"
    return "\n".join([start, *rules])


def schema_rule(schema: str) -> str:
    return f"%json {json.dumps(json.loads(schema) | {'x-guidance': JSON_LAYOUT})}"


def checked_tools(path: Path, encoding: str, progress: Progress) -> Toolset:
    """Read a file of tools. Refuse a schema that no reply could satisfy, and warn of what is not enforced."""
    places = read_tools(path, encoding)
    for tool, place in places.items():
        try:
            if loosened := enforceable(tool).loosened:
                progress(Note(f"{place}: calls of {tool.name} are not held to {', '.join(loosened)}", warning=True))
        except InputError as error:
            raise InputError(f"{place}: {error}") from error
    require_enforceable(toolset := Toolset(tuple(places)))
    return toolset


def not_enforced(tools: Sequence[Tool]) -> dict[str, list[str]]:
    """By tool name, the constraints of its schema that the grammar does not enforce."""
    return {tool.name: list(loosened) for tool in tools if (loosened := enforceable(tool).loosened)}


def require_enforceable(toolset: Toolset) -> None:
    """Refuse a user's tools if together they are too many or too intricate for one grammar."""
    if problem := _grammar_error(reply_grammar(toolset, PLAIN, {})):
        raise InputError(f"a reply cannot be held to these tools: {problem}")


def _argument_rules(rule: str, root: Schema) -> list[str]:
    """Rules that take the arguments in any order, each at most once.

    A plain %json rule would fix their order, which models ignore. The rule's parameter has one bit for each argument
    written so far, and the required arguments take the lowest bits.
    """
    schema = resolved(root, root)
    properties = {name: child for name, child in schema.get("properties", {}).items() if child is not False}
    required = list(dict.fromkeys(schema.get("required", ())))
    is_plain = schema.get("additionalProperties") is False and not any(key in schema for key in _SHAPING_KEYWORDS)
    if not (is_plain and 0 < len(properties) <= _MAX_UNORDERED_KEYS):
        return [f"{rule}: {_json_rule(root, root)}"]
    names = list(dict.fromkeys([*required, *properties]))
    firsts = [f"{rule}_pair{n} {rule}_rest::{hex(1 << n)}" for n in range(len(names))]
    rests = [f'", " {rule}_pair{n} {rule}_rest::set_bit({n}) %if bit_clear({n})' for n in range(len(names))]
    end = f'"}}" %if is_ones([0:{len(required)}])' if required else '"}"'
    return [
        f'{rule}: "{{" ({" | ".join(firsts + ([] if required else [end]))})',
        f"{rule}_rest::_ : " + "\n  | ".join([end, *rests]),
        *(
            f"{rule}_pair{n}: {json.dumps(json.dumps(name, ensure_ascii=False) + ': ', ensure_ascii=False)} "
            + _json_rule(properties[name], root)
            for n, name in enumerate(names)
        ),
    ]


def _json_rule(schema: Any, root: Schema) -> str:
    """A %json rule for a part of a schema. Its references are redirected to an embedded copy of the `root`."""

    def redirected(subschema: Schema) -> Schema:
        return subschema | {"$ref": "#/$defs/root" + subschema["$ref"][1:]} if "$ref" in subschema else subschema

    document = rewritten(schema, redirected) if isinstance(schema, dict) else {}
    if "#/$defs/root" in json.dumps(document):
        document["$defs"] = {"root": rewritten(root, redirected)}
    options = JSON_LAYOUT | {"coerce_one_of": True, "lenient": True} | UNICODE_ESCAPES
    return f"%json {json.dumps(document | {'x-guidance': options})}"


def _loosened(schema: Schema, loosened: list[str]) -> Schema:
    for key in ("$schema", "$id", "description", "title", "examples", "default"):
        schema.pop(key, None)
    if (name := schema.get("format")) in tuple(_LOCAL_TIMES):  # the standard demands a zone, which tools seldom do
        schema.setdefault("pattern", _LOCAL_TIMES[schema.pop("format")])
    elif name is not None and name not in _ENFORCED_FORMATS:
        loosened.append(f"format {schema.pop('format')}")
    for key in [key for key in schema if key in _UNENFORCED_KEYWORDS or _is_refused_alone(key, schema[key])]:
        if schema.pop(key):
            loosened.append(key)
    return schema


def _closed(parameters: Schema) -> Schema:
    """Make a schema refuse keys that it does not name, unless it allows them outright. Most schemas forget to."""
    is_composed = '"allOf"' in json.dumps(parameters)  # each part of an allOf names only some of the keys

    def close(schema: Schema) -> Schema:
        if schema.get("properties") and not is_composed and not any(key in schema for key in ("anyOf", "oneOf")):
            unnamed = {name: True for name in schema.get("required", ()) if name not in schema["properties"]}
            return {"additionalProperties": False} | schema | {"properties": schema["properties"] | unnamed}
        return schema

    takes_nothing = parameters.get("properties") == {} and not parameters.get("required")
    return ({"additionalProperties": False} if takes_nothing else {}) | dict(rewritten(parameters, close))


def _is_refused_alone(key: str, value: object) -> bool:
    return key in _TRIED_ALONE and bool(_grammar_error(f"start: %json {json.dumps({key: value})}"))


def _grammar_error(grammar: str) -> str:
    from llguidance import LLMatcher

    is_error, messages = LLMatcher.validate_grammar_with_warnings(grammar)
    return re.sub(r"^at \d+\(\d+\): ", "", messages[0].strip()).partition("\n")[0][:200] if is_error else ""
