"""Ranking chunks by a query's words.

FTS5 scores every chunk that has any of them, which for "the" is nearly all. So in a large collection only the chunks
with one of the query's rarer words are scored, and without the commonest words, which BM25 gives little weight.
"""

from functools import lru_cache
from itertools import accumulate

from agentmem_stores.collection.database import Database
from agentmem_stores.collection.records import View
from agentmem_stores.collection.words import query_terms

_SCORED_CHUNKS, _COMMON_SHARE, _COUNTS_KEPT = 20_000, 1 / 8, 2**14
_JOINS = "CROSS JOIN chunks ON chunks.key = words.rowid CROSS JOIN records ON records.key = record"
_MATCHING = "SELECT rowid FROM words WHERE words MATCH ?"


class WordRanker:
    """Over one generation of a collection. Each method gives the scores of the best `count`, by chunk key."""

    def __init__(self, database: Database) -> None:
        self._database = database
        self._chunks_with = lru_cache(_COUNTS_KEPT)(self._count)
        self._common = 0

    def exact(self, text: str, count: int, view: View | None = None) -> dict[int, float]:
        if view is None:
            return self._best(query_terms(text), count)
        condition, values = view.condition()
        return self._best(query_terms(text), count, _JOINS, condition, *values)

    def approximate(self, text: str, count: int) -> dict[int, float]:
        self._common = self._common or 1 + int(_COMMON_SHARE * self._database.value("SELECT count(*) FROM chunks"))
        terms = sorted(filter(self._chunks_with, query_terms(text)), key=self._chunks_with)
        if not (telling := [term for term in terms if self._chunks_with(term) < self._common]):
            return self._best(terms, count)
        totals = accumulate(map(self._chunks_with, telling))
        rare = [term for term, total in zip(telling, totals, strict=True) if total <= _SCORED_CHUNKS] or telling[:1]
        # The plus keeps SQLite from running the outer match once for each row.
        return self._best(telling, count, "", f"+words.rowid IN ({_MATCHING})", " OR ".join(rare))

    def _count(self, term: str) -> int:
        return int(self._database.value(f"SELECT count(*) FROM ({_MATCHING} LIMIT ?)", term, self._common))

    def _best(
        self, terms: list[str], count: int, joins: str = "", condition: str = "1", *values: object
    ) -> dict[int, float]:
        sql = f"SELECT words.rowid, -bm25(words) FROM words {joins} WHERE words MATCH ? AND {condition}"
        rows = self._database.run(f"{sql} ORDER BY 2 DESC LIMIT ?", " OR ".join(terms), *values, count) if terms else []
        return dict(rows)
