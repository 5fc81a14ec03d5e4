"""Reading the turns that a fact store keeps. An exchange is a user's turn with the replies to it."""

import json
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from agentmem_stores.artifact import Array
from agentmem_stores.collection.database import Database
from agentmem_stores.collection.reading import LISTED
from agentmem_stores.collection.records import View
from agentmem_stores.collection.words import ALL_ROWS, RowFilter, WordRanker
from agentmem_stores.facts.vector_scan import VectorScan, unpacked
from agentmem_stores.sources.conversations import ASSISTANT, USER

_TURNS = "SELECT key, id, scope, conversation, exchange, role, speaker, date, source, text, metadata FROM turns"
# A turn that an edit replaced has no passages, and its id goes on with this mark and its key.
RETIRED = "@old"
IS_CURRENT = "EXISTS (SELECT 1 FROM passages WHERE passages.exchange = turns.exchange AND turn = turns.key)"


@dataclass(frozen=True)
class StoredTurn:
    """A stored turn.

    `exchange` is the key of the turn that opens its exchange. `date` is when it was said, or else when it was stored.
    """

    key: int
    id: str
    scope: str
    conversation: str
    exchange: int
    role: str
    speaker: str
    date: str
    source: str
    text: str
    metadata: dict[str, Any]

    @property
    def fields(self) -> dict[str, Any]:
        """The metadata that filters test and that a search hit shows."""
        known = {name: getattr(self, name) for name in ("conversation", "role", "speaker", "date")}
        return self.metadata | {"kind": "turn", **known}


@dataclass(frozen=True)
class TurnPassage:
    """A piece of a turn that is short enough for the encoder to read at once."""

    key: int
    turn: int
    exchange: int
    role: str
    text: str
    vector: Array


class Turns:
    """Queries on a store's turns, for use inside its `reading` block. An `until` hides turns after that moment."""

    def __init__(self, database: Database, width: int) -> None:
        self._database, self._width = database, width
        self._words = WordRanker(database, "passage_words", "passages")
        rows = "SELECT key, scope, vector FROM passages WHERE role = '{}'"
        self._nearby = {
            role: VectorScan(database, width, rows.format(role), shares_unscoped=False) for role in (USER, ASSISTANT)
        }

    def drop_cached_vectors(self, scope: str) -> None:
        for scan in self._nearby.values():
            scan.drop(scope)

    def count(self) -> int:
        return int(self._database.value("SELECT count(*) FROM turns"))

    def are_in(self, view: View) -> bool:
        condition, values = view.owner_condition("turns")
        return bool(self._database.value(f"SELECT 1 FROM turns WHERE {condition} LIMIT 1", *values))

    def passage_count(self, view: View, limit: int) -> int:
        """Count the view's passages, but no further than `limit`."""
        condition, values = view.owner_condition("passages")
        sql = f"SELECT count(*) FROM (SELECT 1 FROM passages WHERE {condition} LIMIT ?)"
        return int(self._database.value(sql, *values, limit))

    def select(self, condition: str = "1", *values: object) -> list[StoredTurn]:
        """Return the turns that meet a SQL `condition` on `turns`, in order of arrival."""
        rows = self._database.run(f"{_TURNS} WHERE {condition} ORDER BY key", *values)
        return [StoredTurn(*row[:-1], json.loads(row[-1])) for row in rows]  # type: ignore[call-arg]

    def by_key(self, keys: Iterable[int]) -> dict[int, StoredTurn]:
        return {turn.key: turn for turn in self.select(f"key {LISTED}", json.dumps([*keys]))}

    def unread(self, keys: Collection[int]) -> list[StoredTurn]:
        """Return the user turns among these keys that no model has written facts from yet."""
        return self.select(f"key {LISTED} AND NOT is_read", json.dumps([*keys]))

    def mark_read(self, keys: Collection[int]) -> None:
        self._database.run(f"UPDATE turns SET is_read = 1 WHERE key {LISTED}", json.dumps([*keys]))

    def nearest(self, query: Array, count: int, view: View, role: str, until: str | None) -> dict[int, float]:
        """Return the `count` highest dot products of this role's passages with `query` [width], by passage key."""
        return self._nearby[role].nearest(query, count, view, lambda keys: self._visible_keys(keys, view, until))

    def matching(self, text: str, count: int, view: View, until: str | None) -> dict[int, float]:
        """Return the best BM25 scores, by passage key."""
        row_filter = RowFilter("CROSS JOIN passages ON key = passage_words.rowid", *view.owner_condition("passages"))
        scores = self._words.approximate(text, count, ALL_ROWS if view.all_scopes else row_filter)
        return {key: scores[key] for key in self._visible_keys(json.dumps([*scores]), view, until)}

    def said_in(self, periods: Sequence[str], count: int, view: View, until: str | None) -> list[int]:
        """Return the keys of the latest passages whose dates match one of these GLOB patterns."""
        condition, values = view.owner_condition("turns")
        sql = f"""SELECT key FROM passages WHERE exchange IN (SELECT exchange FROM turns WHERE {condition}
                  AND ({" OR ".join(["date GLOB ?"] * len(periods))}) ORDER BY key DESC LIMIT ?)"""
        return self._visible_keys(json.dumps(self._database.column(sql, *values, *periods, count)), view, until)

    def exchanges_of(self, passages: Iterable[int]) -> dict[int, int]:
        return dict(
            self._database.run(f"SELECT key, exchange FROM passages WHERE key {LISTED}", json.dumps([*passages]))
        )

    def beside(self, exchanges: Collection[int]) -> list[tuple[int, int]]:
        """Return each pair of consecutive exchanges that includes one of these."""
        sql = f"SELECT previous, key FROM turns WHERE previous {LISTED} OR (key {LISTED} AND previous)"
        return self._database.run(sql, *[json.dumps([*exchanges])] * 2)

    def exchange_before(self, turn: int) -> list[StoredTurn]:
        return self.select("exchange = (SELECT previous FROM turns WHERE key = ?)", turn)

    def exchanges_behind(self, fact: int) -> list[int]:
        """Return the keys of the user's turns that a fact was taken from."""
        return self._database.column("SELECT turn FROM fact_turns WHERE fact = ?", fact)

    def passages(self, keys: Iterable[int], view: View, until: str | None) -> list[TurnPassage]:
        return self._passages_by("key", keys, view, until)

    def passages_of_exchanges(self, exchanges: Iterable[int], view: View, until: str | None) -> list[TurnPassage]:
        return self._passages_by("exchange", exchanges, view, until)

    def _passages_by(self, column: str, keys: Iterable[int], view: View, until: str | None) -> list[TurnPassage]:
        sql = f"SELECT key, turn, exchange, role, text, vector FROM passages WHERE {column} {LISTED} ORDER BY key"
        rows = self._database.run(sql, json.dumps([*keys]))
        if until or view.is_filtered:
            passed = set(self._visible_keys(json.dumps([row[0] for row in rows]), view, until))
            rows = [row for row in rows if row[0] in passed]
        vectors = unpacked(self._database, [row[-1] for row in rows], self._width)
        return [TurnPassage(*row[:-1], vector) for row, vector in zip(rows, vectors, strict=True)]  # type: ignore[call-arg]

    def _visible_keys(self, keys: str, view: View, until: str | None) -> list[int]:
        sql = f"""SELECT passages.key, turn FROM passages CROSS JOIN turns ON turns.key = turn
                  WHERE passages.key {LISTED} AND (? OR date <= ?)"""
        rows = self._database.run(sql, keys, until is None, until)
        if not view.is_filtered:
            return [key for key, _ in rows]
        admitted = {key for key, turn in self.by_key({turn for _, turn in rows}).items() if view.admits(turn.fields)}
        return [key for key, turn in rows if turn in admitted]
