"""What a reader makes of a document: sections of text that know their places and headings, and what was left out."""

import re
from bisect import bisect_right
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from operator import itemgetter

TRAIL_SEPARATOR = " > "
_MAX_TITLE_CHARACTERS = 400
CELL_SEPARATOR = " | "
_SUFFIX = re.compile(r"(?i)st|nd|rd|th|er|re|e|ème|º|ª|o|a|®|™|tm|[*†‡]+")
_EXPONENT = re.compile(r"[-+\u2212]?[\w.]+")
_BEFORE_A_FOOTNOTE = re.compile(r"""(?:[$€£¥] ?[\d.,]+|[^\W\d]{4}|[.,;:!?%"”€])$""")


@dataclass(frozen=True)
class Section:
    """Text that is chunked on its own, so that no chunk crosses its end.

    The text from the offset `starts[i]` onwards comes from `places[i]` in the file. `contexts` is a sorted list of
    (offset, text): a chunk that starts at or after that offset is prefixed with that text, such as its headings.
    """

    text: str
    starts: list[int]
    places: list[str]
    is_markdown: bool = False
    contexts: list[tuple[int, str]] = field(default_factory=list)

    @classmethod
    def at(cls, text: str, place: str = "") -> "Section":
        return cls(text, [0], [place])

    @classmethod
    def by_lines(cls, text: str, *, is_markdown: bool = False) -> "Section":
        starts = [0, *(match.end() for match in re.finditer("\n", text))]
        return cls(text, starts, [f":{number}" for number in range(1, len(starts) + 1)], is_markdown)

    def place(self, offset: int) -> str:
        return self.places[max(0, bisect_right(self.starts, offset) - 1)]

    def context(self, offset: int) -> str:
        index = bisect_right(self.contexts, offset, key=itemgetter(0))
        return self.contexts[index - 1][1] if index else ""


@dataclass
class Findings:
    """`skipped` lists bad records, `warnings` other content that was left out, and `notes` harmless omissions."""

    skipped: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    def left_out(self, name: str, count: int, what: str) -> None:
        if count:
            self.warnings.append(f"{name}: left out {count} {what}")


class Outline:
    """Builds a section's `contexts`. Call `heading` and `rows` in the order of the text."""

    def __init__(self) -> None:
        self.contexts: list[tuple[int, str]] = []
        self._trail: dict[int, str] = {}

    def heading(self, level: int, title: str, start: int, end: int) -> None:
        self._trail = {higher: text for higher, text in self._trail.items() if higher < level}
        self.rows(start, "")
        if title := " ".join(title[:_MAX_TITLE_CHARACTERS].split()):
            self._trail[level] = title
        self.rows(end, "")

    def rows(self, start: int, header: str) -> None:
        """Note that a table's rows begin at the offset `start`. An empty `header` means that the table ends there."""
        lines = TRAIL_SEPARATOR.join(dict.fromkeys(self._trail.values())), header[: 4 * _MAX_TITLE_CHARACTERS].strip()
        self.contexts.append((start, "\n".join(filter(None, lines))))

    def finish_section(self) -> list[tuple[int, str]]:
        """Return the contexts so far, and start the next section under the same headings."""
        contexts, self.contexts = self.contexts, []
        self.rows(0, "")
        return contexts


def row_text(cells: Iterable[str]) -> str:
    """An empty cell keeps its place, so that every value stays under its column."""
    return " ".join(CELL_SEPARATOR.join(cell.replace("|", "\\|") for cell in cells).split())


class Layout:
    """Builds sections from headings, paragraphs and tables, which are added in reading order."""

    def __init__(self) -> None:
        self._outline, self._length = Outline(), 0
        self._pieces: list[str] = []
        self._places: dict[int, str] = {}

    def move_to(self, place: str) -> None:
        """Note that the text from here on comes from this place in the file, such as `#page=2`."""
        self._places[self._length] = place

    def paragraph(self, text: str, end: str = "\n\n") -> None:
        if text.strip():
            self._pieces.append(text + end)
            self._length += len(self._pieces[-1])

    def heading(self, level: int, title: str, *, is_shown: bool = True) -> None:
        """Add a heading. One that is not shown stays out of the text, but is still the context of its passages."""
        start = self._length
        self.paragraph(title if is_shown else "")
        self._outline.heading(level, title, start, self._length)

    def table(self, rows: Iterable[Sequence[str]], places: Sequence[str] = ()) -> None:
        """Add a table. Its header is the first row with two cells filled, and the rows above that are a title."""
        has_header = False
        for number, cells in enumerate(rows):
            if filled := sum(bool(cell.strip()) for cell in cells):
                if places:
                    self.move_to(places[number])
                self.paragraph(row_text(cells if has_header or filled > 1 else filter(str.strip, cells)), "\n")
                if filled > 1 and not has_header:
                    self._outline.rows(self._length, self._pieces[-1])
                    has_header = True
        self._pieces.append("\n")
        self._length += 1
        self._outline.rows(self._length, "")

    def section(self) -> Section:
        """Return everything that was added since the previous section, and start a new one."""
        text, places = "".join(self._pieces).rstrip(), self._places or {0: ""}
        self._pieces, self._places, self._length = [], {}, 0
        return Section(text, list(places), list(places.values()), contexts=self._outline.finish_section())


def superscript(text: str, before: str) -> str:
    """Write an exponent as ^3, and a footnote mark as [3], so that 10³ never becomes 103. It follows `before`."""
    if text.startswith(("[", "(")) and text.endswith("]"):
        return f" {text}"
    if _SUFFIX.fullmatch(text):
        return text
    if _BEFORE_A_FOOTNOTE.search(before[-20:]):
        return f" [{text}]"
    return f"^{text}" if _EXPONENT.fullmatch(text) else f"^({text})"


def subscript(text: str, before: str) -> str:
    return f"_{text}" if before[-1:].isdigit() else text
