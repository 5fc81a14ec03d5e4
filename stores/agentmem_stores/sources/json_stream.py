"""The values of a JSON or JSON Lines file of any size, a block at a time."""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import BinaryIO

from agentmem_stores.errors import InputError
from agentmem_stores.sources.text import MAX_FILE_BYTES, decode_pieces

_BLOCK_BYTES = 2**20
_BETWEEN = re.compile(r"[\s,\ufeff]*")
_NEXT_RECORD = re.compile(r"\n(?=[{\[])")
_HALF_A_CHARACTER = re.compile(rb"[\xc2-\xf4][\x80-\xbf]{0,2}\Z")
_DECODER = json.JSONDecoder()
END_OF_LIST = object()


@dataclass(frozen=True)
class Broken:
    """Text that is not JSON. `is_last_line` if it is only the unfinished end of a file of lines."""

    reason: str
    is_last_line: bool = False


def json_values(file: BinaryIO, name: str, encoding: str) -> Iterator[tuple[int, object]]:
    """Each value with its line. A list at the top gives its items, then END_OF_LIST."""
    text, in_list = _Text(decode_pieces(_blocks(file), name, encoding), name), False
    while first := text.next_character():
        line = text.line
        if first == ("]" if in_list else "["):
            text.advance(text.position + 1)
            if not (in_list := not in_list):
                yield line, END_OF_LIST
            continue
        value = text.next_value()
        if not isinstance(value, Broken):
            yield line, value
            continue
        yield line, Broken(value.reason, value.is_last_line and not in_list)
        if in_list:
            return
        text.skip_record()
    if in_list:
        yield text.line, Broken("broken JSON: the file ends before its list does")


def _blocks(file: BinaryIO) -> Iterator[bytes]:
    block = file.read(_BLOCK_BYTES)
    while following := file.read(_BLOCK_BYTES):
        yield block[:-3]
        block = block[-3:] + following
    yield block[:-3] + _HALF_A_CHARACTER.sub(b"", block[-3:])  # a writer may be in the middle of one


class _Text:
    def __init__(self, pieces: Iterator[str], name: str) -> None:
        self._pieces, self._name, self._text = pieces, name, ""
        self.position, self.line = 0, 1

    def advance(self, position: int) -> None:
        self.line += self._text.count("\n", self.position, position)
        self.position = position

    def next_character(self) -> str:
        while True:
            self.advance(match.end() if (match := _BETWEEN.match(self._text, self.position)) else self.position)
            if self.position < len(self._text) or not self._read_more():
                return self._text[self.position : self.position + 1]

    def next_value(self) -> object:
        while True:
            try:
                value, end = _DECODER.raw_decode(self._text, self.position)
            except json.JSONDecodeError as error:
                ran_out = error.msg.startswith("Unterminated") or len(self._text) - error.pos <= len("-Infinity")
                if ran_out and self._read_more():
                    continue
                rest = self._text[self.position :].rstrip() if ran_out else "\n"
                return Broken(f"broken JSON: {error.msg.removesuffix(' at')}", "\n" not in rest and rest[0] == "{")
            except (RecursionError, ValueError) as error:
                return Broken("nested too deeply" if isinstance(error, RecursionError) else "a number is too long")
            self.advance(end)
            return value

    def skip_record(self) -> None:
        while not (match := _NEXT_RECORD.search(self._text, self.position)):
            self.advance(max(self.position, len(self._text) - 1))
            if not self._read_more():
                return self.advance(len(self._text))
        self.advance(match.end())

    def _read_more(self) -> bool:
        """As much again, up to the limit, so that parsing a large value anew stays linear."""
        rest, added = self._text[self.position :], list[str]()
        if len(rest) > MAX_FILE_BYTES:
            raise InputError(f"{self._name}:{self.line}: a record is over the limit of {MAX_FILE_BYTES // 2**20} MiB")
        for piece in self._pieces:
            added.append(piece)
            if sum(map(len, added)) > min(len(rest), MAX_FILE_BYTES - len(rest)):
                break
        self._text, self.position = rest + "".join(added), 0
        return any(added)
