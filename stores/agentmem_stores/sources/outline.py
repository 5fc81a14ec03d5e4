"""The headings and the column names that each part of a text stands under."""

TRAIL_SEPARATOR = " > "
_MAX_CHARACTERS = 400


class Outline:
    """Told of a text's headings and tables in their order, it gives a section's `contexts`."""

    def __init__(self) -> None:
        self.contexts: list[tuple[int, str]] = []
        self._trail: dict[int, str] = {}

    def heading(self, level: int, title: str, start: int, end: int) -> None:
        self._trail = {higher: text for higher, text in self._trail.items() if higher < level}
        self.rows(start, "")
        if title := " ".join(title[:_MAX_CHARACTERS].split()):
            self._trail[level] = title
        self.rows(end, "")

    def rows(self, start: int, header: str) -> None:
        """A table's rows follow from `start`. With no `header`, they end there."""
        lines = TRAIL_SEPARATOR.join(dict.fromkeys(self._trail.values())), header[: 4 * _MAX_CHARACTERS].strip()
        self.contexts.append((start, "\n".join(filter(None, lines))))

    def turn_page(self) -> list[tuple[int, str]]:
        """The contexts so far. The next text starts under the same headings."""
        contexts, self.contexts = self.contexts, []
        self.rows(0, "")
        return contexts
