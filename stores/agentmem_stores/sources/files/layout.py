"""Joins headings, paragraphs and tables into the text of a section."""

from collections.abc import Iterable, Sequence

from agentmem_stores.sources.outline import Outline
from agentmem_stores.sources.sections import Section

CELL_SEPARATOR = " | "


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
