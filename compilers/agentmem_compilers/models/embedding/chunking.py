"""Cutting documents into chunks that the encoder reads whole."""

from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import TYPE_CHECKING, Any

from semantic_text_splitter import MarkdownSplitter, TextSplitter

from agentmem_stores.collection.records import Chunk
from agentmem_stores.errors import InputError
from agentmem_stores.hashing import content_hash
from agentmem_stores.sources.sections import TRAIL_SEPARATOR, Section

if TYPE_CHECKING:
    from agentmem_compilers.models.embedding.encoder import Encoder

_SEAM_TOKENS = 2  # two texts can take a token more when they are joined than when they are apart
_TITLE_SHARE = 0.25  # of a chunk, at most
_CONTEXT_SHARE = 0.3
_MIN_TOKENS = 8
_MAX_TOKEN_BYTES = 8


class Chunker:
    """Each chunk is encoded under its document's title. A long title is cut here, but not for full-text search."""

    def __init__(self, encoder: "Encoder", prompt: str, chunk_tokens: int) -> None:
        self._encoder = encoder
        self._max_tokens = min(chunk_tokens, encoder.room(prompt) - (_SEAM_TOKENS if prompt else 0))
        if self._max_tokens < _MIN_TOKENS:
            raise InputError(f"the encoder has room for only {self._max_tokens} tokens; use another --encoder")
        self._splitter = lru_cache(8)(self._new_splitter)

    def split(self, documents: Sequence[tuple[str, Sequence[Section]]]) -> Iterator[list[tuple[Chunk, str]]]:
        """For each (title, sections), yield its chunks, each with the text to encode."""
        headings = {title: self._heading_line(title, _TITLE_SHARE) for title in {title for title, _ in documents}}
        # Most records fit one chunk, which one batched token count shows. A long text is not worth counting first.
        longest = self._max_tokens * _MAX_TOKEN_BYTES
        wholes = [[_as_one_chunk(section, longest) for section in sections] for _, sections in documents]
        titled = zip((headings[title][0] for title, _ in documents), wholes, strict=True)
        counts = iter(self._encoder.count([heading + text for heading, texts in titled for text in texts]))
        for (title, sections), texts in zip(documents, wholes, strict=True):
            heading, heading_tokens = headings[title]
            pieces: list[tuple[str, str, int]] = []
            for section, text in zip(sections, texts, strict=True):
                if (tokens := next(counts)) <= self._max_tokens and len(text.encode()) <= longest:
                    pieces += [(text, section.place(_start(section)), tokens)] if text else []
                else:
                    pieces += self._pieces(section, heading, heading_tokens)
            yield [(Chunk(text, place, n, content_hash(heading + text)), heading + text) for text, place, n in pieces]

    def _pieces(self, section: Section, heading: str, heading_tokens: int) -> list[tuple[str, str, int]]:
        lines = {
            text: self._heading_line(text, _CONTEXT_SHARE) for text in {"", *(text for _, text in section.contexts)}
        }
        taken = heading_tokens + max(tokens for _, tokens in lines.values())
        # The size is rounded, so that a few splitters serve titles of every length.
        max_tokens = max(self._max_tokens - (taken + 7 & ~7), min(self._max_tokens - taken, self._max_tokens // 2), 1)
        found = self._splitter(section.is_markdown, max_tokens).chunk_indices(section.text)
        contexts = [lines[section.context(start)][0] for start, _ in found]
        parts = zip(found, contexts, [*contexts[1:], ""], strict=False)
        kept = [
            (start, context + text)
            for (start, text), context, following in parts
            if not _only_repeats_headings(text, following)
        ]
        counts = self._encoder.count([heading + text for _, text in kept])
        return [(text, section.place(start), tokens) for (start, text), tokens in zip(kept, counts, strict=True)]

    def _heading_line(self, text: str, share: float) -> tuple[str, int]:
        """Cut a text to this share of a chunk, as a line that goes before the chunk. Also returns its token count."""
        if not text:
            return "", 0
        offsets = self._encoder.tokenizer.encode(text, add_special_tokens=False).offsets
        most = int(self._max_tokens * share)
        kept = text if len(offsets) <= most else text[: offsets[most][0]]
        return f"{kept}\n", min(len(offsets), most) + _SEAM_TOKENS

    def _new_splitter(self, is_markdown: bool, max_tokens: int) -> Any:
        # Bytes count too: a tokenizer that drops or merges unknown characters may count a long text as one token,
        # while the decoder may need a token for each of its bytes.
        def size(text: str) -> int:
            by_length = -(-len(text.encode()) // _MAX_TOKEN_BYTES)
            return by_length if by_length > max_tokens else max(by_length, self._encoder.count([text])[0])

        return (MarkdownSplitter if is_markdown else TextSplitter).from_callback(size, max_tokens)


def _start(section: Section) -> int:
    return len(section.text) - len(section.text.lstrip())


def _as_one_chunk(section: Section, longest: int) -> str:
    text = section.text.strip()[: longest + 1]
    return f"{context}\n{text}" if text and (context := section.context(_start(section))) else text


def _only_repeats_headings(text: str, context: str) -> bool:
    """Whether a chunk has only headings that the next chunk's `context` repeats. Alone, they would answer nothing."""
    lines = [line.strip("# ") for line in text.split("\n") if line.strip()]
    return bool(context) and set(lines) <= set(context.partition("\n")[0].split(TRAIL_SEPARATOR))
