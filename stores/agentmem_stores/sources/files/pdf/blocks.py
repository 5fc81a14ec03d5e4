"""Finds a page's paragraphs and tables. Text that is side by side is either a table or columns of prose."""

import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from agentmem_stores.sources.files.pdf.lines import Fragment, Glyph, Line, glyph_text

Band = tuple[float, float]
"""The left and right edges of a column."""
_LABEL = re.compile(r"\W{1,2}|\(?(?:[\d.]{1,8}|[a-zA-Z]|[ivx]{1,4})[.)]")
_PROSE_CHARACTERS, _PROSE_SHARE = 22, 0.7
# These are the largest distances between the bottoms of two lines that belong together, in line heights.
_PARAGRAPH_STEP, _ROW_STEP = 1.6, 2.6


@dataclass
class Block:
    """Either a paragraph, with the `height` of its letters, or the `rows` of a table."""

    text: str = ""
    height: float = 0
    rows: list[list[str]] = field(default_factory=list)


class RuledTable:
    """A table with drawn borders, as pdfplumber found it. pdfplumber measures down from the page's `top`."""

    def __init__(self, table: Any, top: float) -> None:
        self._top, self._box = top, table.bbox
        self._rows = [(row.bbox, [(cell, list[Glyph]()) for cell in row.cells]) for row in table.rows]

    def take(self, glyph: Glyph) -> bool:
        """Put the glyph into the cell that it lies in. Returns False if there is no such cell."""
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
        return Block(rows=[[glyph_text(glyphs) for _, glyphs in cells] for _, cells in self._rows])


def parts_of(lines: Iterable[list[Glyph]], tables: Sequence[RuledTable]) -> list[Line | Block]:
    """The page's lines and ruled tables, in order. A table is placed where its first glyph is drawn."""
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
    """Split lines into paragraphs, columns of prose, and tables that have no borders."""
    start = index = 0
    while index < len(lines):
        end, bands = _side_by_side(lines, index)
        if sum(map(_has_cells, run := lines[index:end])) < 2:
            index += 1
            continue
        yield from _paragraphs(lines[start:index])
        rows = [[_text_in(line, band) for band in bands] for line in run]
        columns = list(zip(*rows, strict=True))
        if all(map(_is_prose, columns)):
            for column in columns:
                cells = zip(run, column, strict=True)
                narrowed = [replace(line, fragments=[Fragment(text, 0, 0)]) for line, text in cells if text]
                yield from _paragraphs(narrowed)
        else:
            yield Block(rows=rows)
        start = index = end
    yield from _paragraphs(lines[start:])


def _side_by_side(lines: Sequence[Line], start: int) -> tuple[int, list[Band]]:
    """Find the run of lines from `start` that share its column gaps. Returns the run's end, and its columns."""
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
    """Whether the line has several cells. A list's bullet or number does not count as one."""
    return len(line.fragments) > 1 + bool(_LABEL.fullmatch(line.fragments[0].text))


def _text_in(line: Line, band: Band) -> str:
    return " ".join(fragment.text for fragment in line.fragments if band[0] <= fragment.left <= band[1])


def _is_prose(column: Sequence[str]) -> bool:
    """A column is prose if most of its lines are long, and some continue the sentence of the line above."""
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
