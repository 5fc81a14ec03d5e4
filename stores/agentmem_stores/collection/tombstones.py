"""What a document store knows of the documents that it erased: a digest of each one's id, and one of its contents.

A forgotten conversation also leaves one for each exchange, since it may come again with more of them.
By these a build keeps a forgotten document out, and a module that was trained on an erased one is recognised.
"""

import hashlib
import json
from collections.abc import Collection, Iterable, Sequence
from functools import reduce

from agentmem_stores.artifact_kinds import DOCUMENT_STORE
from agentmem_stores.collection.chats import conversation_ids
from agentmem_stores.collection.database import Database

DocumentMark = tuple[int, int]
"""The digest of an id, and that of the contents."""
_TABLE = """CREATE TABLE IF NOT EXISTS tombstones (
    id INTEGER NOT NULL, contents INTEGER NOT NULL, is_forgotten INTEGER NOT NULL, PRIMARY KEY (id, contents)
) WITHOUT ROWID"""
_UNKNOWN: DocumentMark = (0, 0)
_OPENING_CHARACTERS = 40


def mark_of(id: str, hash: str) -> DocumentMark:
    """Return the digests of a record's id and of its hash."""
    return _digest(id), _digest(hash)


def exchange_mark(id: str, scope: str, place: str, text: str) -> DocumentMark:
    """Return the mark of one exchange of a conversation. It covers only the opening words, which no chunking cuts."""
    opening = text.strip().partition("\n")[0][:_OPENING_CHARACTERS].strip()
    return mark_of(id, json.dumps([scope, place, opening]))


def bury(database: Database, ids: Sequence[str], *, is_forgotten: bool) -> None:
    """Leave a tombstone for each of these records, in the transaction that then deletes them."""
    if ids and database.kind == DOCUMENT_STORE:
        rows = database.run(
            "SELECT id, hash FROM records WHERE id IN (SELECT value FROM json_each(?))", json.dumps(ids)
        )
        _add(database, ((*mark_of(*row), is_forgotten) for row in rows))
        for id in conversation_ids(database, ids) if is_forgotten else ():
            _add(database, ((*mark, True) for mark in stored_exchanges(database, id)))
            if database.value("SELECT 1 FROM records WHERE id = ? AND id = substr(hash, 1, 16)", id):
                marks = [exchange_mark("", *exchange) for exchange in _exchanges(database, id)]
                _add(database, [(*reduce(_followed_by, marks, _UNKNOWN), True)])


def stored_exchanges(database: Database, id: str) -> set[DocumentMark]:
    return {exchange_mark(id, *exchange) for exchange in _exchanges(database, id)}


def forgotten_beginning(marks: Sequence[DocumentMark], forgotten: Collection[DocumentMark]) -> int:
    """Count the first exchanges of a conversation that make up whole forgotten ones, given their marks under no id.

    One that came with no id is named by its hash, so it has another id each time that it grows.
    """
    count, run = 0, _UNKNOWN
    for number, mark in enumerate(marks, 1):
        if (run := _followed_by(run, mark)) in forgotten:
            count, run = number, _UNKNOWN
    return count


def _followed_by(run: DocumentMark, mark: DocumentMark) -> DocumentMark:
    return mark_of("", json.dumps([run, mark]))


def _exchanges(database: Database, id: str) -> list[tuple[str, str, str]]:
    # With min(), SQLite takes the other columns from the first chunk of each exchange.
    sql = """SELECT scope, place, text, min(chunks.key) FROM records JOIN chunks ON record = records.key
             WHERE id = ? GROUP BY place ORDER BY 4"""
    return [row[:3] for row in database.run(sql, id)]


def inherit(database: Database, earlier: Database, dropped: Sequence[str]) -> None:
    """Give a store that replaces an `earlier` one its tombstones, and one for each of the `dropped` records."""
    rows = _rows(earlier)
    for id in dropped:
        rows += [(*mark_of(id, hash), False) for hash in earlier.column("SELECT hash FROM records WHERE id = ?", id)]
    if not rows and has_erased(earlier):
        rows = [(*_UNKNOWN, False)]
    with database.transaction(write=True):
        _add(database, rows)


def erased_ids(database: Database) -> set[int]:
    """Return the digest of every id that was forgotten, or dropped by a build."""
    return {id for id, _, _ in _rows(database)}


def lacks_erased(database: Database, marks: Iterable[DocumentMark]) -> bool:
    """Tell whether the store has erased one of these documents, and has not got it back."""
    erased = erased_ids(database)
    if not (suspects := {mark for mark in marks if mark[0] in erased}):
        return False
    return bool(suspects.difference(mark_of(*row) for row in database.each("SELECT id, hash FROM records")))


def forgotten_marks(database: Database) -> set[DocumentMark]:
    return {(id, contents) for id, contents, is_forgotten in _rows(database) if is_forgotten}


def held_back(ids: Sequence[str]) -> str:
    """Return the warning for documents that are among a build's inputs, and are left out."""
    return f"{len(ids):,} forgotten document(s) stay out, such as {ids[0]!r}; --restore adds them again"


def has_erased(database: Database) -> bool:
    """Tell whether any document may have been erased. Earlier releases left no tombstones, only gaps in the vectors."""
    issued = database.value("SELECT seq FROM sqlite_sequence WHERE name = 'vectors'") or 0
    return bool(_rows(database) or issued > database.value("SELECT total(rows) FROM shards"))


def _rows(database: Database) -> list[tuple[int, int, bool]]:
    exists = database.value("SELECT 1 FROM sqlite_master WHERE name = 'tombstones'")
    return database.run("SELECT id, contents, is_forgotten FROM tombstones") if exists else []


def _add(database: Database, rows: Iterable[tuple[int, int, bool]]) -> None:
    database.run(_TABLE)
    database.connection.executemany("INSERT OR REPLACE INTO tombstones VALUES (?, ?, ?)", rows)


def _digest(text: str) -> int:
    return int.from_bytes(hashlib.sha256(text.encode(errors="surrogatepass")).digest()[:8], signed=True)
