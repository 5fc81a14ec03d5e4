"""Reads the values of a JSON or JSON Lines file of any size, a block at a time."""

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
class BrokenJson:
    """Text that is not JSON. `is_last_line` means that it is only the unfinished last line of a JSON Lines file."""

    reason: str
    is_last_line: bool = False


def json_values(file: BinaryIO, name: str, encoding: str) -> Iterator[tuple[int, object]]:
    """Yield each value with its line. A top-level list yields its items, and then END_OF_LIST."""
    buffer, in_list = _JsonBuffer(decode_pieces(_blocks(file), name, encoding), name), False
    while first := buffer.next_character():
        line = buffer.line
        if first == ("]" if in_list else "["):
            buffer.advance(buffer.position + 1)
            if not (in_list := not in_list):
                yield line, END_OF_LIST
            continue
        value = buffer.next_value()
        if not isinstance(value, BrokenJson):
            yield line, value
            continue
        yield line, BrokenJson(value.reason, value.is_last_line and not in_list)
        if in_list:
            return
        buffer.skip_record()
    if in_list:
        yield buffer.line, BrokenJson("broken JSON: the file ends before its list does")


def _blocks(file: BinaryIO) -> Iterator[bytes]:
    block = file.read(_BLOCK_BYTES)
    while following := file.read(_BLOCK_BYTES):
        yield block[:-3]
        block = block[-3:] + following
    yield block[:-3] + _HALF_A_CHARACTER.sub(b"", block[-3:])  # The file may still be growing mid-character.


class _JsonBuffer:
    """The part of a file that has been decoded and not yet parsed."""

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
                return BrokenJson(f"broken JSON: {error.msg.removesuffix(' at')}", "\n" not in rest and rest[0] == "{")
            except (RecursionError, ValueError) as error:
                return BrokenJson("nested too deeply" if isinstance(error, RecursionError) else "a number is too long")
            self.advance(end)
            return value

    def skip_record(self) -> None:
        while not (match := _NEXT_RECORD.search(self._text, self.position)):
            self.advance(max(self.position, len(self._text) - 1))
            if not self._read_more():
                return self.advance(len(self._text))
        self.advance(match.end())

    def _read_more(self) -> bool:
        """Double the unparsed text, up to the limit, so that retries on a large value take linear time in all."""
        rest, added = self._text[self.position :], list[str]()
        if len(rest) > MAX_FILE_BYTES:
            raise InputError(f"{self._name}:{self.line}: a record is over the limit of {MAX_FILE_BYTES // 2**20} MiB")
        for piece in self._pieces:
            added.append(piece)
            if sum(map(len, added)) > min(len(rest), MAX_FILE_BYTES - len(rest)):
                break
        self._text, self.position = rest + "".join(added), 0
        return any(added)
