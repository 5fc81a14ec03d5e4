"""A document's text, with a way back to where each part of it stands in its file."""

import re
from bisect import bisect_right
from dataclasses import dataclass, field
from operator import itemgetter


@dataclass(frozen=True)
class Section:
    """No chunk crosses a section's end. From the offset `starts[i]` on, the text stands at `places[i]`.

    `contexts` has (offset, text), in order: a chunk that starts from that offset on is given that text before its own.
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
        found = bisect_right(self.contexts, offset, key=itemgetter(0))
        return self.contexts[found - 1][1] if found else ""
