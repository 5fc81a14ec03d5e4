"""Ranking chunks by a query's words.

FTS5 scores every chunk that has any of the words, which for "the" is nearly all. So a large collection scores only
the chunks with one of the query's rarer words, and ignores the commonest words, to which BM25 gives little weight.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import accumulate

from agentmem_stores.collection.database import Database
from agentmem_stores.collection.words import query_terms

_SCORED_CHUNKS, _COMMON_SHARE, _COUNTS_KEPT = 20_000, 1 / 8, 2**14
_FEW_ROWS, _GROWTH_BEFORE_RECOUNT = 2_000, 1.25


@dataclass(frozen=True)
class RowFilter:
    """SQL that limits which rows are ranked. It must refer to the full-text table by name, not by an alias."""

    joins: str = ""
    condition: str = "1"
    values: Sequence[object] = ()


ALL_ROWS = RowFilter()


class WordRanker:
    """BM25 search in `table`, the full-text index of the table `rows`.

    Each method returns the scores of the best `count` rows, by key.
    """

    def __init__(self, database: Database, table: str = "words", rows: str = "chunks") -> None:
        self._database, self._table, self._rows = database, table, rows
        self._matching = f"SELECT rowid FROM {table} WHERE {table} MATCH ?"
        self._rows_with = lru_cache(_COUNTS_KEPT)(self._count)
        self._common, self._counted_to = 0, 0

    def exact(self, text: str, count: int, row_filter: RowFilter = ALL_ROWS) -> dict[int, float]:
        return self._best(query_terms(text), count, row_filter)

    def approximate(self, text: str, count: int, row_filter: RowFilter = ALL_ROWS) -> dict[int, float]:
        """Skip the query's common words, which makes a large table quick to search. A small one is searched exactly."""
        if (last := self._database.value(f"SELECT max(key) FROM {self._rows}") or 0) < _FEW_ROWS:
            return self.exact(text, count, row_filter)
        if last > _GROWTH_BEFORE_RECOUNT * self._counted_to:
            self._common = 1 + int(_COMMON_SHARE * self._database.value(f"SELECT count(*) FROM {self._rows}"))
            self._counted_to = last
            self._rows_with.cache_clear()
        terms = sorted(query_terms(text), key=self._rows_with)
        informative = [term for term in terms if self._rows_with(term) < self._common]
        totals = zip(informative, accumulate(map(self._rows_with, informative)), strict=True)
        rarest = next(filter(None, map(self._rows_with, informative)), 0)
        rare = [term for term, total in totals if total <= max(_SCORED_CHUNKS, rarest)]
        if row_filter is ALL_ROWS and len(rare) < len(informative):
            # The plus keeps SQLite from running the outer match once for each row.
            row_filter = RowFilter("", f"+{self._table}.rowid IN ({self._matching})", [" OR ".join(rare)])
        return self._best(informative, count, row_filter) or self._best(terms, count, row_filter)

    def with_terms(self, terms: list[str], text: str, count: int, row_filter: RowFilter) -> dict[int, float]:
        """Rank as `exact` does, but only the rows that contain one of these full-text terms."""
        condition = f"{row_filter.condition} AND +{self._table}.rowid IN ({self._matching})"
        return self._best(
            query_terms(text) + terms,
            count,
            RowFilter(row_filter.joins, condition, [*row_filter.values, " OR ".join(terms)]),
        )

    def _count(self, term: str) -> int:
        return int(self._database.value(f"SELECT count(*) FROM ({self._matching} LIMIT ?)", term, self._common))

    def _best(self, terms: list[str], count: int, row_filter: RowFilter) -> dict[int, float]:
        table = self._table
        sql = f"""SELECT {table}.rowid, -bm25({table}) FROM {table} {row_filter.joins}
                  WHERE {table} MATCH ? AND {row_filter.condition} ORDER BY 2 DESC LIMIT ?"""
        return dict(self._database.run(sql, " OR ".join(terms), *row_filter.values, count) if terms else [])
