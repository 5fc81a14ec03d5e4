"""Reads a page's lines in the order in which they are drawn. Positions are in points from the lower left corner."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from statistics import median
from typing import Any, NamedTuple

from agentmem_stores.sources.files.scripts import superscript

BROKEN_WORD = "\x02"
"""PDFium's mark for a hyphen at the end of a line."""
# These are fractions of the text's height.
_WORD_GAP, _CELL_GAP, _SCRIPT_SIZE, _SCRIPT_RISE = 0.15, 1.0, 0.87, 0.2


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
        fragments = [Fragment(glyph_text(run), min(g.left for g in run), max(g.right for g in run)) for run in groups]
        return cls(fragments, bottom, height)

    @property
    def text(self) -> str:
        return " ".join(fragment.text for fragment in self.fragments)


def glyph_text(glyphs: Sequence[Glyph]) -> str:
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
