"""Decodes bytes to text, and text to JSON or YAML values, within limits on size and nesting."""

import codecs
import json
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import webencodings
import yaml

from agentmem_stores.errors import InputError, first_line

STDIN = Path("-")
MAX_FILE_BYTES = 256 * 2**20
MAX_NESTING = 64
_MAX_ALIASED_VALUES = 1_000_000


def display_name(path: Path) -> str:
    return "stdin" if path == STDIN else str(path)


def read_text(path: Path, encoding: str = "utf-8", limit: int = MAX_FILE_BYTES) -> str:
    """The file's text with \\n line ends. `-` is stdin. A byte order mark overrides `encoding`."""
    return decode_text(read_bytes(path, limit), display_name(path), encoding)


def read_bytes(path: Path, limit: int = MAX_FILE_BYTES) -> bytes:
    name = display_name(path)
    try:
        with sys.stdin.buffer if path == STDIN else path.open("rb") as file:
            data = file.read(limit + 1)
    except OSError as error:
        raise InputError(f"cannot read {name}: {error.strerror}") from error
    if len(data) > limit:
        raise InputError(f"{name} is larger than the limit of {limit // 2**20} MiB; split it")
    return data


def decode_text(data: bytes, name: str, encoding: str = "utf-8") -> str:
    return "".join(decode_pieces([data], name, encoding)).replace("\r\n", "\n").replace("\r", "\n")


def decode_pieces(pieces: Iterable[bytes], name: str, encoding: str) -> Iterator[str]:
    """Decode bytes as they arrive, leaving line ends unchanged."""
    line = 1
    try:
        codec = webencodings.lookup(encoding) or webencodings.Encoding(encoding, codecs.lookup(encoding))
        "".encode(codec.codec_info.name)  # This refuses codecs that are not for text, such as hex.
        for text in webencodings.iter_decode(pieces, codec, errors="strict")[0]:
            if "\0" in text:
                raise InputError(f"{name} holds NUL bytes; if it is text, name its encoding, as in --encoding utf-16le")
            line += text.count("\n")
            yield text
    except LookupError as error:
        raise InputError(f"--encoding {encoding!r} is unknown; try utf-8, cp1252 or shift_jis") from error
    except UnicodeDecodeError as error:
        line += error.object.count(b"\n", 0, error.start)
        raise InputError(f"{name}:{line}: not {error.encoding} text; name its encoding with --encoding") from error


def decode_json(text: str, start: int = 0) -> tuple[Any, int]:
    """The JSON value at `start`, and where it ends. Raises ValueError."""
    try:
        return _JSON.raw_decode(text, start)
    except RecursionError as error:
        raise ValueError(f"nested deeper than {MAX_NESTING} levels") from error


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(fields := dict(pairs)) < len(pairs):
        raise ValueError("a field appears twice in one object")
    return fields


class TypedDecimal(float):
    """A number that remembers its spelling: as an id or an expected answer, 6.50 must not become 6.5."""

    def __init__(self, spelling: str) -> None:
        self._spelling = spelling

    def __str__(self) -> str:
        return self._spelling


_JSON = json.JSONDecoder(object_pairs_hook=_object, parse_float=TypedDecimal, parse_constant=lambda _: None)


def load_yaml(text: str, name: str, first_line_number: int = 1) -> tuple[Any, list[int]]:
    """The value, and the line of each item if it is a list.

    Scalars stay text, because YAML would read the answer `no` as false and `01234` as octal.
    """
    try:
        depth = 0
        for event in yaml.parse(text, yaml.BaseLoader):
            depth += isinstance(event, yaml.CollectionStartEvent) - isinstance(event, yaml.CollectionEndEvent)
            if depth > MAX_NESTING:
                raise InputError(f"{name}: nested deeper than {MAX_NESTING} levels")
        root = yaml.compose(text, yaml.BaseLoader)
        if root is None:
            return None, []
        value = _plain(root, [len(text) + _MAX_ALIASED_VALUES], 0)
    except yaml.MarkedYAMLError as error:
        line = first_line_number + (error.problem_mark.line if error.problem_mark else 0)
        advice = "; put text that has a colon in quotes" if "mapping values" in str(error.problem) else ""
        raise InputError(f"{name}:{line}: broken YAML: {error.problem}{advice}") from error
    except yaml.YAMLError as error:
        raise InputError(f"{name}: broken YAML: {first_line(error)}") from error
    items = root.value if isinstance(root, yaml.SequenceNode) else []
    return value, [first_line_number + item.start_mark.line for item in items]


def _plain(node: yaml.Node, budget: list[int], depth: int) -> Any:
    budget[0] -= 1
    if budget[0] < 0 or depth > MAX_NESTING:
        raise yaml.MarkedYAMLError(problem="its aliases expand too far", problem_mark=node.start_mark)
    if isinstance(node, yaml.ScalarNode):
        return None if node.style is None and node.value in ("", "~", "null") else node.value
    if isinstance(node, yaml.SequenceNode):
        return [_plain(item, budget, depth + 1) for item in node.value]
    fields: dict[str, Any] = {}
    for key, value in node.value:
        if not isinstance(key, yaml.ScalarNode) or key.value in fields:
            raise yaml.MarkedYAMLError(problem="a key is repeated or is not text", problem_mark=key.start_mark)
        fields[key.value] = _plain(value, budget, depth + 1)
    merged = fields.pop("<<", [])
    for inherited in merged if isinstance(merged, list) else [merged]:
        if isinstance(inherited, dict):
            fields = inherited | fields
    return fields
