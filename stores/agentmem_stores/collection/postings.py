"""Exact BM25 for a large collection.

FTS5 takes about a microsecond to score a chunk, and a word such as "the" is in most of them. But BM25 is a sum over the
query's terms. So each term's share is computed once for all its chunks and kept, and a search only adds up arrays.
"""

import math
import sqlite3
import weakref
from functools import cached_property, lru_cache

import numpy as np

from agentmem_stores.artifact import Array
from agentmem_stores.collection.database import Database
from agentmem_stores.collection.words import query_terms

_K1, _B, _LEAST_IDF = 1.2, 0.75, 1e-6  # the constants of FTS5's bm25()
_TOKENIZER = "porter unicode61 remove_diacritics 2"  # that of the table `words`
_TERMS_KEPT = 2**14
_SAMPLE_STEP, _COMMON_SHARE = 64, 1 / 8


class Postings:
    """BM25 search over one generation of a collection. Call it inside a transaction."""

    def __init__(self, database: Database) -> None:
        self._database = database
        self._shares = lru_cache(_TERMS_KEPT)(self._packed_shares)

    def best(self, text: str, count: int, allowed: Array | None = None) -> dict[int, float]:
        """Return the `count` best scores by chunk key, among the `allowed` keys. Of equals, the lower key wins."""
        scores = self._scores
        scores.fill(0)
        for term in query_terms(text):
            keys, shares = self._shares(term)
            if keys is None:
                scores += shares
            else:
                np.add.at(scores, keys, shares)
        scores = scores if allowed is None else scores[allowed]
        # The best few of a sample cannot beat the best few of all, so they give a floor that spares a long sort.
        sample = np.sort(scores[::_SAMPLE_STEP])
        floor = sample[-count] if count <= len(sample) else 0
        rows = np.flatnonzero(scores >= floor if floor else scores > 0)
        rows = rows[np.argsort(-scores[rows], kind="stable")[:count]]
        best = rows if allowed is None else allowed[rows]
        return dict(zip(best.tolist(), scores[rows].tolist(), strict=True))

    def _packed_shares(self, term: str) -> tuple[Array | None, Array]:
        """A common term gets no keys, and a share for every chunk, which is several times as quick to add."""
        keys, shares = self._read_shares(term)
        if len(keys) < _COMMON_SHARE * len(self._dampers):
            return keys, shares
        return None, np.bincount(keys, shares, len(self._dampers)).astype(np.float32)

    def _read_shares(self, term: str) -> tuple[Array, Array]:
        """Return the keys [N] of the chunks that have a term, and what it adds to the score of each."""
        database = self._database
        stems = self._tokenizer.stems(term)
        if term.endswith("*") or len(stems) != 1:  # only FTS5 can match a prefix or a phrase
            rows = np.array(database.run("SELECT rowid, -bm25(words) FROM words WHERE words MATCH ?", term))
            keys, shares = rows.reshape(-1, 2).T
            return keys.astype(np.int32), shares.astype(np.float32)
        database.run("CREATE VIRTUAL TABLE IF NOT EXISTS temp.occurrences USING fts5vocab(main, words, instance)")
        listed = database.value("SELECT group_concat(doc) FROM occurrences WHERE term = CAST(? AS TEXT)", stems[0])
        keys, times = np.unique(_numbers(listed), return_counts=True)
        others = len(self._lengths[0]) - len(keys)
        idf = max(math.log((others + 0.5) / (len(keys) + 0.5)), _LEAST_IDF)
        return keys, (idf * times * (_K1 + 1) / (times + self._dampers[keys])).astype(np.float32)

    @cached_property
    def _scores(self) -> Array:
        """Every search reuses this array, since the system takes longer to hand out a new one than to fill it."""
        return np.empty(len(self._dampers), np.float32)

    @cached_property
    def _tokenizer(self) -> "_Tokenizer":
        return _Tokenizer()

    @cached_property
    def _lengths(self) -> tuple[Array, Array]:
        """The key of every chunk [N], and its length in words [N], which FTS5 stores as a varint."""
        ((keys, sizes),) = self._database.run("SELECT group_concat(id), group_concat(hex(sz), '') FROM words_docsize")
        return _numbers(keys), _varints(bytes.fromhex(sizes or ""))

    @cached_property
    def _dampers(self) -> Array:
        """By chunk key, the part of BM25's denominator that grows with the chunk's length."""
        keys, lengths = self._lengths
        dampers = np.zeros(keys.max(initial=0) + 1, np.float32)
        dampers[keys] = _K1 * (1 - _B + _B * lengths * len(keys) / max(1, lengths.sum()))
        return dampers


class _Tokenizer:
    """Splits a term as the index did. SQLite offers its tokenizer only through a table."""

    def __init__(self) -> None:
        self._connection = sqlite3.connect(":memory:", check_same_thread=False)
        self._connection.execute(f"CREATE VIRTUAL TABLE query USING fts5(text, tokenize='{_TOKENIZER}')")
        self._connection.execute("CREATE VIRTUAL TABLE stems USING fts5vocab(query, instance)")
        weakref.finalize(self, self._connection.close)

    def stems(self, term: str) -> list[bytes]:
        """The stemmer works on bytes, so a stem may not be valid text."""
        try:
            self._connection.execute("INSERT INTO query VALUES (?)", (term,))
            return [stem for (stem,) in self._connection.execute("SELECT CAST(term AS BLOB) FROM stems")]
        finally:
            self._connection.rollback()


def _numbers(listed: str | None) -> Array:
    """Parse the result of `group_concat`, which is several times as quick as fetching rows."""
    return np.fromstring(listed or "", np.int32, sep=",")


def _varints(data: bytes) -> Array:
    """Decode numbers of seven bits a byte, highest first. The top bit of a byte says that another follows."""
    octets = np.frombuffer(data, np.uint8)
    ends = np.flatnonzero(octets < 128)
    owners = np.searchsorted(ends, places := np.arange(len(octets)))
    return np.bincount(owners, (octets & 127) * 128.0 ** (ends[owners] - places))
