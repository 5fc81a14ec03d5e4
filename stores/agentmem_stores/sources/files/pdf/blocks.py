"""A page's paragraphs and tables. Lines that stand side by side are a table's rows, or columns of prose."""

import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from agentmem_stores.sources.files.pdf.lines import Fragment, Glyph, Line, text_of

Band = tuple[float, float]
_LABEL = re.compile(r"\W{1,2}|\(?(?:[\d.]{1,8}|[a-zA-Z]|[ivx]{1,4})[.)]")
_PROSE_CHARACTERS, _PROSE_SHARE = 22, 0.7
# From one line's bottom to the next, as shares of their height.
_PARAGRAPH_STEP, _ROW_STEP = 1.6, 2.6


@dataclass
class Block:
    """A paragraph in letters of this `height`, or a table's `rows`."""

    text: str = ""
    height: float = 0
    rows: list[list[str]] = field(default_factory=list)


class RuledTable:
    """From pdfplumber, whose positions count down from the page's `top`."""

    def __init__(self, table: Any, top: float) -> None:
        self._top, self._box = top, table.bbox
        self._rows = [(row.bbox, [(cell, list[Glyph]()) for cell in row.cells]) for row in table.rows]

    def take(self, glyph: Glyph) -> bool:
        x, y = (glyph.left + glyph.right) / 2, self._top - (glyph.bottom + glyph.top) / 2

        def holds(box: Sequence[float] | None) -> bool:
            return box is not None and box[0] <= x < box[2] and box[1] <= y < box[3]

        for box, cells in self._rows if holds(self._box) else ():
            for cell, glyphs in cells if holds(box) else ():
                if holds(cell):
                    glyphs.append(glyph)
                    return True
        return False

    def block(self) -> Block:
        return Block(rows=[[text_of(glyphs) for _, glyphs in cells] for _, cells in self._rows])


def parts_of(lines: Iterable[list[Glyph]], tables: Sequence[RuledTable]) -> list[Line | Block]:
    """A ruled table stands where its first glyph is drawn."""
    parts: list[Line | RuledTable] = []
    for glyphs in lines:
        owners = [next((table for table in tables if table.take(glyph)), None) for glyph in glyphs]
        if outside := [glyph for glyph, owner in zip(glyphs, owners, strict=True) if not owner]:
            parts.append(Line.of(outside))
        parts += [table for table in dict.fromkeys(owners) if table and table not in parts]
    return [part if isinstance(part, Line) else part.block() for part in parts]


def blocks_of(parts: Sequence[Line | Block]) -> Iterator[Block]:
    lines: list[Line] = []
    for part in parts:
        if isinstance(part, Line):
            lines.append(part)
        else:
            yield from [*_unruled(lines), part]
            lines = []
    yield from _unruled(lines)


def _unruled(lines: Sequence[Line]) -> Iterator[Block]:
    start = place = 0
    while place < len(lines):
        end, bands = _side_by_side(lines, place)
        if sum(map(_has_cells, run := lines[place:end])) < 2:
            place += 1
            continue
        yield from _paragraphs(lines[start:place])
        rows = [[_text_in(line, band) for band in bands] for line in run]
        columns = list(zip(*rows, strict=True))
        if all(map(_is_prose, columns)):
            for column in columns:
                cells = zip(run, column, strict=True)
                narrowed = [replace(line, fragments=[Fragment(text, 0, 0)]) for line, text in cells if text]
                yield from _paragraphs(narrowed)
        else:
            yield Block(rows=rows)
        start = place = end
    yield from _paragraphs(lines[start:])


def _side_by_side(lines: Sequence[Line], start: int) -> tuple[int, list[Band]]:
    """Where the lines end that leave the gaps between the first one's fragments open, and the bands that they fill."""
    bands, end = _merged([], lines[start]), start + 1
    while end < len(lines) and _has_cells(lines[start]) and len(bands) > 1:
        line, wider = lines[end], _merged(bands, lines[end])
        bridges = any(sum(f.left < right and left < f.right for left, right in bands) > 1 for f in line.fragments)
        reach = _ROW_STEP if line.fragments[1:] else _PARAGRAPH_STEP
        if bridges or not 0 < lines[end - 1].bottom - line.bottom < reach * line.height:
            break
        bands, end = wider, end + 1
    return end, bands


def _merged(bands: Sequence[Band], line: Line) -> list[Band]:
    merged: list[Band] = []
    for left, right in sorted([*bands, *((fragment.left, fragment.right) for fragment in line.fragments)]):
        if merged and left <= merged[-1][1]:
            merged[-1] = merged[-1][0], max(right, merged[-1][1])
        else:
            merged.append((left, right))
    return merged


def _has_cells(line: Line) -> bool:
    """A list's bullet or number is no cell."""
    return len(line.fragments) > 1 + bool(_LABEL.fullmatch(line.fragments[0].text))


def _text_in(line: Line, band: Band) -> str:
    return " ".join(fragment.text for fragment in line.fragments if band[0] <= fragment.left <= band[1])


def _is_prose(column: Sequence[str]) -> bool:
    """Its lines are long, and some go on with the sentence of the line above."""
    texts = [text for text in column if text]
    is_long = sum(len(text.encode()) >= _PROSE_CHARACTERS for text in texts) >= _PROSE_SHARE * len(texts)
    return is_long and any(text[0].isalpha() and not text[0].isupper() for text in texts[1:])


def _paragraphs(lines: Sequence[Line]) -> Iterator[Block]:
    start = 0
    for end in range(1, len(lines) + 1):
        if end == len(lines) or not _follows(lines[end], lines[end - 1]):
            yield Block("\n".join(line.text for line in lines[start:end]), lines[start].height)
            start = end


def _follows(line: Line, above: Line) -> bool:
    is_near = 0 < above.bottom - line.bottom < _PARAGRAPH_STEP * line.height
    return (is_near and 0.85 * above.height < line.height < 1.15 * above.height) or line.text[:1].islower()
