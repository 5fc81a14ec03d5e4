"""Finds the lines, paragraphs and tables of a PDF's page, which stores only positioned glyphs.

Glyphs are read in the order in which they are drawn. Positions are in points from the lower left corner. Text that is
side by side is either a table or columns of prose.
"""

import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from statistics import median
from typing import Any, NamedTuple

from agentmem_stores.sources.sections import superscript

BROKEN_WORD = "\x02"
"""PDFium's mark for a hyphen at the end of a line."""
# These are fractions of the text's height.
_WORD_GAP = 0.15
_CELL_GAP = 1.0
_SCRIPT_SIZE = 0.87
_SCRIPT_RISE = 0.2

Band = tuple[float, float]
"""The left and right edges of a column."""
_LABEL = re.compile(r"\W{1,2}|\(?(?:[\d.]{1,8}|[a-zA-Z]|[ivx]{1,4})[.)]")
_PROSE_CHARACTERS = 22
_PROSE_SHARE = 0.7
# These are the largest distances between the bottoms of two lines that belong together, in line heights.
_PARAGRAPH_STEP = 1.6
_ROW_STEP = 2.6


class Glyph(NamedTuple):
    """`text` starts with a space if it starts a word."""

    text: str
    left: float
    bottom: float
    right: float
    top: float

    @property
    def height(self) -> float:
        return self.top - self.bottom


class Fragment(NamedTuple):
    """A stretch of a line with no wide gap in it."""

    text: str
    left: float
    right: float


@dataclass(frozen=True)
class Line:
    fragments: list[Fragment]
    bottom: float
    height: float

    @classmethod
    def of(cls, glyphs: list[Glyph]) -> "Line":
        bottom, height = median(glyph.bottom for glyph in glyphs), median(glyph.height for glyph in glyphs)
        groups = [[glyphs[0]]]
        for glyph in glyphs[1:]:
            last = groups[-1][-1]
            if glyph.text[0] == " " and glyph.left - last.right > _CELL_GAP * height and glyph.bottom < last.top:
                groups.append([])
            groups[-1].append(glyph)
        fragments = [Fragment(_glyph_text(run), min(g.left for g in run), max(g.right for g in run)) for run in groups]
        return cls(fragments, bottom, height)

    @property
    def text(self) -> str:
        return " ".join(fragment.text for fragment in self.fragments)


def _glyph_text(glyphs: Sequence[Glyph]) -> str:
    text, index = "", 0
    while index < len(glyphs):
        base, end = glyphs[index], index + 1
        while end < len(glyphs) and _is_raised(glyphs[end], base):
            end += 1
        text += base.text
        if script := "".join(glyph.text for glyph in glyphs[index + 1 : end]).strip():
            text += superscript(script, text)
        index = end
    return text.strip().encode("utf-16", "surrogatepass").decode("utf-16", "replace")


def _is_raised(glyph: Glyph, base: Glyph) -> bool:
    rise = glyph.bottom - base.bottom
    return glyph.height < _SCRIPT_SIZE * base.height and _SCRIPT_RISE * base.height < rise < base.height


def glyphs_by_line(page: Any) -> Iterator[list[Glyph]]:
    from pypdfium2.raw import FPDFText_GetUnicode

    text, line, space = page.get_textpage(), list[Glyph](), ""
    for index in range(text.count_chars()):
        character = chr(code) if 0 < (code := FPDFText_GetUnicode(text, index)) <= 0x10FFFF else "\ufffd"
        if character.isspace():
            space += character
            continue
        glyph = Glyph(character, *text.get_charbox(index, loose=True))
        # PDFium also breaks a line where text is only raised or lowered.
        if line and (line[-1].text.endswith(BROKEN_WORD) or ("\n" in space and not _continues_line(glyph, line[-1]))):
            yield line
            line = []
        touches = line and space == "\r\n" and glyph.left - line[-1].right < _WORD_GAP * glyph.height
        line.append(glyph._replace(text=f" {character}") if (space or not line) and not touches else glyph)
        space = ""
    yield line


def _continues_line(glyph: Glyph, last: Glyph) -> bool:
    overlap = min(glyph.top, last.top) - max(glyph.bottom, last.bottom)
    return overlap > 0.4 * min(glyph.height, last.height) and glyph.left > last.left


@dataclass
class PageBlock:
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

    def block(self) -> PageBlock:
        return PageBlock(rows=[[_glyph_text(glyphs) for _, glyphs in cells] for _, cells in self._rows])


def parts_of(lines: Iterable[list[Glyph]], tables: Sequence[RuledTable]) -> list[Line | PageBlock]:
    """The page's lines and ruled tables, in order. A table is placed where its first glyph is drawn."""
    parts: list[Line | RuledTable] = []
    for glyphs in lines:
        owners = [next((table for table in tables if table.take(glyph)), None) for glyph in glyphs]
        if outside := [glyph for glyph, owner in zip(glyphs, owners, strict=True) if not owner]:
            parts.append(Line.of(outside))
        parts += [table for table in dict.fromkeys(owners) if table and table not in parts]
    return [part if isinstance(part, Line) else part.block() for part in parts]


def blocks_of(parts: Sequence[Line | PageBlock]) -> Iterator[PageBlock]:
    lines: list[Line] = []
    for part in parts:
        if isinstance(part, Line):
            lines.append(part)
        else:
            yield from [*_unruled(lines), part]
            lines = []
    yield from _unruled(lines)


def _unruled(lines: Sequence[Line]) -> Iterator[PageBlock]:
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
            yield PageBlock(rows=rows)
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


def _paragraphs(lines: Sequence[Line]) -> Iterator[PageBlock]:
    start = 0
    for end in range(1, len(lines) + 1):
        if end == len(lines) or not _follows(lines[end], lines[end - 1]):
            yield PageBlock("\n".join(line.text for line in lines[start:end]), lines[start].height)
            start = end


def _follows(line: Line, above: Line) -> bool:
    is_near = 0 < above.bottom - line.bottom < _PARAGRAPH_STEP * line.height
    return (is_near and 0.85 * above.height < line.height < 1.15 * above.height) or line.text[:1].islower()
