"""Tracks the headings and the column names that each part of a text falls under."""

TRAIL_SEPARATOR = " > "
_MAX_CHARACTERS = 400


class Outline:
    """Builds a section's `contexts`. Call `heading` and `rows` in the order of the text."""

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
        """Note that a table's rows begin at the offset `start`. An empty `header` means that the table ends there."""
        lines = TRAIL_SEPARATOR.join(dict.fromkeys(self._trail.values())), header[: 4 * _MAX_CHARACTERS].strip()
        self.contexts.append((start, "\n".join(filter(None, lines))))

    def finish_section(self) -> list[tuple[int, str]]:
        """Return the contexts so far, and start the next section under the same headings."""
        contexts, self.contexts = self.contexts, []
        self.rows(0, "")
        return contexts
