"""Cutting documents into chunks that the encoder reads whole."""

from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import Any

from semantic_text_splitter import MarkdownSplitter, TextSplitter

from agentmem_compilers.models.encoder import Encoder
from agentmem_stores.collection.records import Chunk
from agentmem_stores.errors import InputError
from agentmem_stores.hashing import content_hash
from agentmem_stores.sources.sections import Section

_SEAM_TOKENS = 2  # joining two texts can take a token more than their sum
_TITLE_SHARE = 0.25
_MIN_TOKENS = 8
_MAX_TOKEN_CHARACTERS = 32


class Chunker:
    """The encoder gets each chunk under its document's title. Full-text search has all of a title that is too long."""

    def __init__(self, encoder: Encoder, prompt: str, chunk_tokens: int) -> None:
        self._encoder = encoder
        self._room = min(chunk_tokens, encoder.room(prompt) - (_SEAM_TOKENS if prompt else 0))
        if self._room < _MIN_TOKENS:
            raise InputError(f"the encoder has room for only {self._room} tokens; use another --encoder")
        self._splitter = lru_cache(8)(self._new_splitter)

    def split(self, documents: Sequence[tuple[str, Sequence[Section]]]) -> Iterator[list[tuple[Chunk, str]]]:
        """For each (title, sections), its chunks, each with the text to encode."""
        headings = {title: self._heading(title) for title in {title for title, _ in documents}}
        # Most records are one chunk, which one batched count shows. A long text is not worth counting first.
        longest = self._room * _MAX_TOKEN_CHARACTERS
        whole = [headings[title][0] + s.text.strip()[: longest + 1] for title, sections in documents for s in sections]
        counts = iter(self._encoder.count(whole))
        for title, sections in documents:
            heading, heading_tokens = headings[title]
            pieces: list[tuple[str, str, int]] = []
            for section in sections:
                text, tokens = section.text.strip(), next(counts)
                if tokens <= self._room and len(text) <= longest:
                    pieces += [(text, section.place(section.text.index(text)), tokens)] if text else []
                else:
                    pieces += self._pieces(section, heading, heading_tokens)
            yield [(Chunk(text, place, n, content_hash(heading + text)), heading + text) for text, place, n in pieces]

    def _pieces(self, section: Section, heading: str, heading_tokens: int) -> list[tuple[str, str, int]]:
        # Rounded, so that a few splitters serve titles of every length.
        room = self._room - (min(heading_tokens + 7 & ~7, self._room // 2) if heading else 0)
        found = self._splitter(section.is_markdown, room).chunk_indices(section.text)
        counts = self._encoder.count([heading + text for _, text in found])
        return [(text, section.place(start), tokens) for (start, text), tokens in zip(found, counts, strict=True)]

    def _heading(self, title: str) -> tuple[str, int]:
        if not title:
            return "", 0
        offsets, most = (
            self._encoder.tokenizer.encode(title, add_special_tokens=False).offsets,
            int(self._room * _TITLE_SHARE),
        )
        kept = title if len(offsets) <= most else title[: offsets[most][0]]
        return f"{kept}\n", min(len(offsets), most) + _SEAM_TOKENS

    def _new_splitter(self, is_markdown: bool, room: int) -> Any:
        # A tokenizer that drops or merges what it does not know would call a text of any length one token.
        def size(text: str) -> int:
            by_length = -(-len(text) // _MAX_TOKEN_CHARACTERS)
            return by_length if by_length > room else max(by_length, self._encoder.count([text])[0])

        return (MarkdownSplitter if is_markdown else TextSplitter).from_callback(size, room)
