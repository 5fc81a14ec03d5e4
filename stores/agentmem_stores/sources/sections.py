"""A stretch of a document's text, with a map from its offsets to places in the file, such as lines or pages."""

import re
from bisect import bisect_right
from dataclasses import dataclass, field
from operator import itemgetter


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
