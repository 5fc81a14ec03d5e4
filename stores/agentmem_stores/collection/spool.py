"""A build's documents and chunks, in a temporary database, so that memory does not grow with the corpus."""

import json
import sqlite3
from collections.abc import Iterator, Sequence
from itertools import groupby

from agentmem_stores.collection.records import Chunk, Record
from agentmem_stores.sources.sections import Section

_SCHEMA = """
CREATE TABLE seen (id TEXT PRIMARY KEY, place TEXT, hash TEXT) WITHOUT ROWID;
CREATE TABLE moved (source TEXT, origin TEXT, id TEXT);
CREATE TABLE documents (number INTEGER PRIMARY KEY, record TEXT, sections TEXT);
CREATE TABLE chunks (document INTEGER, text TEXT, place TEXT, tokens INTEGER, hash TEXT);
CREATE TABLE inputs (hash TEXT PRIMARY KEY, tokens INTEGER, text TEXT);
"""
_BATCH_DOCUMENTS = 512
_BATCH_CHARACTERS = 2**20


class Spool:
    """A temporary database. SQLite unlinks its file as soon as it opens it, so nothing outlives the process."""

    def __init__(self) -> None:
        self._connection = sqlite3.connect("")
        self._connection.executescript(_SCHEMA)
        self._execute = self._connection.execute

    def close(self) -> None:
        self._connection.close()

    def seen(self, id: str) -> tuple[str, str] | None:
        """Return where this id occurred in the inputs and with what hash, or None if it has not occurred."""
        found: tuple[str, str] | None = self._execute("SELECT place, hash FROM seen WHERE id = ?", (id,)).fetchone()
        return found

    def see(self, record: Record, place: str) -> None:
        self._execute("INSERT INTO seen VALUES (?, ?, ?)", (record.id, place, record.hash))

    def move(self, record: Record) -> None:
        """Note the new source and origin of a record whose contents are unchanged."""
        self._execute("INSERT INTO moved VALUES (?, ?, ?)", (record.source, record.origin, record.id))

    def moved(self) -> Iterator[tuple[str, str, str]]:
        return self._execute("SELECT * FROM moved")

    def add(self, record: Record, sections: Sequence[Section]) -> None:
        parts = json.dumps(vars(record)), json.dumps([vars(section) for section in sections])
        self._execute("INSERT INTO documents VALUES (NULL, ?, ?)", parts)

    def document_count(self) -> int:
        return self._count("documents")

    def moved_count(self) -> int:
        return self._count("moved")

    def input_count(self) -> int:
        return self._count("inputs")

    def _count(self, table: str) -> int:
        return int(self._execute(f"SELECT count(*) FROM {table}").fetchone()[0])

    def documents(self) -> Iterator[list[tuple[int, str, list[Section]]]]:
        """Yield the documents in batches of (number, title, sections)."""
        batch, characters = [], 0
        for number, record, sections in self._execute("SELECT * FROM documents"):
            batch.append((number, json.loads(record)["title"], [Section(**fields) for fields in json.loads(sections)]))
            characters += len(sections)
            if len(batch) == _BATCH_DOCUMENTS or characters > _BATCH_CHARACTERS:
                yield batch
                batch, characters = [], 0
        if batch:
            yield batch

    def add_chunk(self, document: int, chunk: Chunk) -> None:
        self._execute("INSERT INTO chunks VALUES (?, ?, ?, ?, ?)", (document, *vars(chunk).values()))

    def add_input(self, chunk: Chunk, text: str) -> None:
        """Queue a text for the encoder. Equal texts are encoded once."""
        self._execute("INSERT OR IGNORE INTO inputs VALUES (?, ?, ?)", (chunk.hash, chunk.tokens, text))

    def inputs(self) -> Iterator[tuple[str, int, str]]:
        """Yield (hash, tokens, text) for each queued text, longest first.

        A batch then needs little padding, and a batch size that is too large fails at once.
        """
        return self._execute("SELECT * FROM inputs ORDER BY tokens DESC, hash")

    def chunked(self) -> Iterator[tuple[Record, list[Chunk]]]:
        rows = self._execute("SELECT record, chunks.* FROM chunks CROSS JOIN documents ON number = document")
        for record, chunk_rows in groupby(rows, lambda row: row[0]):
            yield Record(**json.loads(record)), [Chunk(*row[2:]) for row in chunk_rows]
