"""Turns the loose schemas that people write into standard JSON Schema."""

from collections.abc import Callable
from typing import Any

from agentmem_stores.sources.text import MAX_NESTING

Schema = dict[str, Any]

_JSON_TYPES = ("string", "number", "integer", "boolean", "array", "object", "null")
_OTHER_TYPE_NAMES = {
    **dict.fromkeys(("str", "char", "text"), "string"),
    **dict.fromkeys(("float", "double", "decimal"), "number"),
    **dict.fromkeys(("int", "long", "bigint"), "integer"),
    **dict.fromkeys(("list", "tuple", "set", "arraylist"), "array"),
    **dict.fromkeys(("dict", "map", "hashmap"), "object"),
    "bool": "boolean",
    "none": "null",
}
_ANY_TYPE = ("any", "")
_NAMED_CHILDREN = ("properties", "$defs", "definitions", "patternProperties")
_LISTED_CHILDREN = ("anyOf", "oneOf", "allOf", "prefixItems")
_SINGLE_CHILDREN = ("items", "additionalProperties", "not")


def rewritten(schema: Any, change: Callable[[Schema], Schema], depth: int = 0) -> Any:
    """A copy with `change` applied to every subschema, innermost first. Raises ValueError for a broken one."""
    if isinstance(schema, bool):
        return schema
    if not isinstance(schema, dict):
        raise ValueError(f"a schema must be an object, not {str(schema)[:40]!r}")
    if depth > MAX_NESTING:
        raise ValueError(f"the schema is nested deeper than {MAX_NESTING} levels")
    copy = {key: value for key, value in schema.items() if value is not None or key in ("default", "const")}
    if isinstance(copy.get("items"), list):  # JSON Schema wrote tuples this way before its 2020 draft.
        copy["prefixItems"] = copy.pop("items")
    for key, value in copy.items():
        if key in _NAMED_CHILDREN:
            if not isinstance(value, dict):
                raise ValueError(f"`{key}` must be an object")
            copy[key] = {name: rewritten(child, change, depth + 1) for name, child in value.items()}
        elif key in _LISTED_CHILDREN:
            if not isinstance(value, list):
                raise ValueError(f"`{key}` must be a list")
            copy[key] = [rewritten(child, change, depth + 1) for child in value]
        elif key in _SINGLE_CHILDREN:
            copy[key] = rewritten(value, change, depth + 1)
    return change(copy)


def standard_parameters(schema: Any) -> Schema:
    """A tool's parameters as an object schema. Raises ValueError for one that is broken."""
    parameters = rewritten(schema or {}, _standard)
    if not isinstance(parameters, dict) or parameters.get("type", "object") != "object":
        raise ValueError("the parameters must be a schema of type object")
    rewritten(parameters, lambda subschema: _require_target(subschema, parameters))
    has_shape = any(key in parameters for key in ("properties", "$ref", "additionalProperties", *_LISTED_CHILDREN))
    return {"type": "object", **parameters, **({} if has_shape else {"properties": {}})}


def resolved(schema: Any, root: Schema) -> Any:
    """The schema that a `$ref` points to. Any other schema is returned unchanged."""
    for _ in range(MAX_NESTING):
        if not isinstance(schema, dict) or "$ref" not in schema:
            return schema
        reference, schema = schema["$ref"], root
        if not isinstance(reference, str) or not (reference == "#" or reference.startswith("#/")):
            raise ValueError(f"the $ref {str(reference)[:80]!r} must point inside the tool's own schema")
        try:
            for step in reference.split("/")[1:]:
                schema = schema[int(step) if isinstance(schema, list) else step.replace("~1", "/").replace("~0", "~")]
        except (LookupError, TypeError, ValueError) as error:
            raise ValueError(f"the $ref {reference[:80]!r} points to nothing") from error
    raise ValueError("a $ref points to itself")


def in_schema_order(value: Any, schema: Any, root: Schema) -> Any:
    """The value with the keys of every object in the order of its schema, which is how a grammar writes them."""
    schema = resolved(schema, root)
    if not isinstance(schema, dict):
        return value
    choices = [resolved(choice, root) for key in _LISTED_CHILDREN[:3] for choice in schema.get(key, ())]
    shapes = [shape for shape in (schema, *choices) if isinstance(shape, dict)]
    if isinstance(value, list):
        items = next((shape["items"] for shape in shapes if "items" in shape), None)
        return [in_schema_order(item, items, root) for item in value]
    if not isinstance(value, dict):
        return value
    properties = max((shape.get("properties", {}) for shape in shapes), key=lambda known: len(value.keys() & known))
    keys = [*(key for key in properties if key in value), *(key for key in value if key not in properties)]
    return {key: in_schema_order(value[key], properties.get(key), root) for key in keys}


def _standard(schema: Schema) -> Schema:
    if "type" in schema:
        listed = schema["type"] if isinstance(schema["type"], list) else [schema["type"]]
        if any(str(name).lower() in _ANY_TYPE for name in listed):
            del schema["type"]
        else:
            types = list(dict.fromkeys(map(_type_name, listed)))
            schema["type"] = types[0] if len(types) == 1 else types
    if isinstance(schema.get("required"), bool):  # JSON Schema's draft 3 put this on the property itself.
        del schema["required"]
    required = schema.get("required", [])
    if not isinstance(required, list) or not all(isinstance(name, str) for name in required):
        raise ValueError("`required` must be a list of names")
    if "enum" in schema:
        if not isinstance(schema["enum"], list) or not schema["enum"]:
            raise ValueError("`enum` must be a list of at least one value")
        if schema.get("type") == "array" and not any(isinstance(choice, list) for choice in schema["enum"]):
            items = schema.get("items")
            schema["items"] = (items if isinstance(items, dict) else {}) | {"enum": schema.pop("enum")}
    if schema.pop("nullable", None) is True:
        return {"anyOf": [schema, {"type": "null"}]}
    return schema


def _type_name(name: object) -> str:
    lowered = str(name).lower()
    if lowered not in _JSON_TYPES and lowered not in _OTHER_TYPE_NAMES:
        raise ValueError(f"the type {str(name)[:40]!r} is unknown; use one of {', '.join(_JSON_TYPES)}")
    return _OTHER_TYPE_NAMES.get(lowered, lowered)


def _require_target(schema: Schema, root: Schema) -> Schema:
    resolved(schema, root)
    return schema
