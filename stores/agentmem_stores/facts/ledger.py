"""Reading a fact store. As a `Collection`, it is the searchable layer; the ledger is in the same database."""

import json
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from agentmem_stores.artifact import Array
from agentmem_stores.collection.bm25 import RowFilter, WordRanker
from agentmem_stores.collection.database import DATABASE
from agentmem_stores.collection.reading import LISTED, Collection
from agentmem_stores.collection.records import View
from agentmem_stores.collection.words import match_expression
from agentmem_stores.errors import InputError
from agentmem_stores.facts import KIND
from agentmem_stores.facts.nearby import VectorScan, unpacked
from agentmem_stores.facts.records import LedgerEntry, Probe, Round, clock
from agentmem_stores.facts.schema import STAND_INS
from agentmem_stores.facts.turns import Turns
from agentmem_stores.identity import ModelIdentity
from agentmem_stores.sources.kinds import Fact

_RIVALS = 8
IN_FORCE = "(until IS NULL OR until > ?)"
"""True of a fact that has not ended by the moment given."""
_ENTRIES = """
SELECT key, id, fact, source, arrived, place, label, decided_by, reason, probe, since, until, replaces, successor,
    key IN (SELECT fact FROM profile),
    (SELECT json_group_array(turns.id) FROM fact_turns CROSS JOIN turns ON turns.key = turn WHERE fact = facts.key)
FROM facts
"""


@dataclass(frozen=True)
class Visibility:
    """The facts of a view that hold at `moment`: the whole ledger's, or those of the searchable layer.

    Only a question about the past hides turns by their dates, since another machine's clock may run ahead.
    """

    view: View
    moment: str
    is_layer: bool = False
    is_past: bool = False

    @property
    def turns_until(self) -> str | None:
        return self.moment if self.is_past else None

    def condition(self) -> tuple[str, list[str]]:
        """SQL over `facts`, without the view's filters. The plus keeps SQLite from walking a whole scope."""
        in_scope, values = self.view.scope_condition("+facts")
        in_layer = " AND listed IS NOT NULL" * self.is_layer
        return f"{in_scope} AND since <= ? AND {IN_FORCE}{in_layer}", [*values, self.moment, self.moment]


class FactStore(Collection):
    def __init__(self, path: Path, kind: str | None = KIND) -> None:
        if not (path / DATABASE).is_file():
            raise InputError(f"{path} is not a store; make one with `agentmem route FACTS --out {path}`")
        super().__init__(path, kind)
        if self.database.setting("format", int) == 1:
            for statement in STAND_INS:
                self.database.run(statement)
        vectors = "SELECT key, scope, vector FROM facts CROSS JOIN fact_vectors ON fact_vectors.fact = key"
        self._nearby = VectorScan(self.database, self.space.width, vectors)
        self._fact_words = WordRanker(self.database, "fact_words", "facts")
        self.turns = Turns(self.database, self.space.width)

    def entries(self, condition: str = "1", *values: object) -> list[LedgerEntry]:
        """In order of arrival. `condition` is SQL over `facts`."""
        return [_entry(row) for row in self.database.run(f"{_ENTRIES} WHERE {condition} ORDER BY key", *values)]

    def entries_of(self, keys: Iterable[int]) -> dict[int, LedgerEntry]:
        return {entry.key: entry for entry in self.entries(f"key {LISTED}", json.dumps(list(keys)))}

    def versions_of(self, id: str, scope: str) -> list[LedgerEntry]:
        """Return the facts of this scope that have this id, oldest first."""
        return self.entries("id = ? AND +scope = ?", id, scope)  # the plus keeps SQLite from using the scope index

    def unrouted_entries(self) -> list[LedgerEntry]:
        return self.entries("label IS NULL")

    def stored_entries(self) -> list[LedgerEntry]:
        """Return the facts whose place is `stored`, including those that have ended."""
        return self.entries("place = 'stored'")

    def entries_in_weights(self, moment: str) -> list[LedgerEntry]:
        """Return the facts that are left to the model or its adapter, and have not ended by `moment`."""
        return self.entries(f"place != 'stored' AND {IN_FORCE}", moment)

    def shared_entries_without_end(self) -> list[LedgerEntry]:
        return self.entries("until IS NULL AND scope = ''")

    def entries_superseded_by(self, keys: Iterable[int]) -> list[LedgerEntry]:
        return self.entries(f"successor {LISTED}", json.dumps([*keys]))

    def count_superseded_by(self, keys: Iterable[int]) -> int:
        return int(self.database.value(f"SELECT count(*) FROM facts WHERE successor {LISTED}", json.dumps([*keys])))

    def fact_keys(self) -> list[int]:
        return self.database.column("SELECT key FROM facts")

    def keys_by_hash(self, hashes: Iterable[str], *, routed_only: bool = False) -> dict[str, int]:
        """Return the key of each of these facts that the ledger has."""
        sql = f"SELECT hash, key FROM facts WHERE hash {LISTED} AND {'label IS NOT NULL' if routed_only else '1'}"
        return dict(self.database.run(sql, json.dumps([*hashes])))

    def searchable_keys(self) -> set[int]:
        return set(self.database.column("SELECT key FROM facts WHERE listed IS NOT NULL"))

    def keys_in_weights(self, keys: Iterable[int]) -> list[int]:
        """Return those of these keys whose facts are left to the model or its adapter."""
        sql = f"SELECT key FROM facts WHERE place != 'stored' AND key {LISTED}"
        return self.database.column(sql, json.dumps([*keys]))

    def keys_in_adapter(self) -> list[int]:
        """Return the keys of the facts whose place is `trained`."""
        return self.database.column("SELECT key FROM facts WHERE place = 'trained'")

    def taught_keys(self) -> set[int]:
        """Return the keys of the facts that any round trained on, whether or not the adapter learned them."""
        return set(self.database.column("SELECT DISTINCT fact FROM taught"))

    def routing_decisions(self, keys: Iterable[int]) -> list[tuple[str | None, str | None, int]]:
        """Return each fact's label, what decided it, and 1 if an audit overruled the router."""
        sql = f"SELECT label, decided_by, mistaken FROM facts WHERE key {LISTED}"
        return self.database.run(sql, json.dumps([*keys]))

    def model(self, role: str = "model") -> tuple[ModelIdentity, str] | None:
        """The answering `model` or the `small` one, and where it was last found."""
        if not (fields := self.database.setting(role, dict)):
            return None
        return ModelIdentity(fields["name"], fields["fingerprint"]), fields["location"]

    def rounds(self) -> list[Round]:
        rows = self.database.run("SELECT version, last_key, checksum, tainted FROM rounds ORDER BY version")
        return [Round(version, last_key, checksum, bool(tainted)) for version, last_key, checksum, tainted in rows]

    @property
    def version(self) -> int:
        """Of the adapter in use; 0 is the base model. A number is never used twice."""
        return int(self.database.value("SELECT coalesce(max(version), 0) FROM rounds"))

    @property
    def state(self) -> tuple[int, str | None]:
        """What a verdict on a fact depends on."""
        with self.reading():
            model = self.model()
            return self.version, model[0].fingerprint if model else None

    @property
    def holds_forgotten(self) -> bool:
        """Whether the adapter in use was trained on a fact that has been erased since."""
        return any(own.tainted for own in self.rounds()[-1:])

    @property
    def label_count(self) -> int:
        """Probed facts that a router can learn from, under the adapter in use."""
        return int(self.database.value("SELECT count(*) FROM samples WHERE version = ?", self.version))

    @property
    def size(self) -> int:
        return int(self.database.value("SELECT count(*) FROM facts"))

    @property
    def last_key(self) -> int:
        """The key of the newest fact, or 0 if there is none."""
        return int(self.database.value("SELECT coalesce(max(key), 0) FROM facts"))

    @property
    def unteachable_to(self) -> int:
        """The last key that a consolidation saw when it found nothing to train on."""
        return int(self.database.setting("unteachable_to", int))

    def now(self) -> str:
        """Never before the last arrival, which a machine with another clock may have stamped."""
        return max(clock(), self.database.value("SELECT arrived FROM facts ORDER BY key DESC LIMIT 1") or "")

    def visible(self, view: View, moment: str) -> list[int]:
        """Keys of the ledger's facts that hold at `moment` in the view's scopes."""
        sql = f"SELECT key FROM facts WHERE (? OR scope IN ('', ?)) AND since <= ? AND {IN_FORCE}"
        return self.database.column(f"{sql} ORDER BY key", view.all_scopes, view.scope or "", moment, moment)

    def ledger_vectors(self, keys: Sequence[int]) -> Array:
        """[N, width]"""
        rows = dict(self.database.run(f"SELECT fact, vector FROM fact_vectors WHERE fact {LISTED}", json.dumps(keys)))
        return unpacked(self.database, [rows.get(key, b"") for key in keys], self.space.width)

    def nearest_facts(self, query: Array, count: int, visibility: Visibility) -> dict[int, float]:
        """The best products with `query` [width], by key."""
        return self._nearby.nearest(query, count, visibility.view, lambda keys: self._visible_keys(keys, visibility))

    def facts_with_words(self, text: str, count: int, visibility: Visibility) -> dict[int, float]:
        """BM25 by key."""
        among = RowFilter("CROSS JOIN facts ON key = fact_words.rowid", *visibility.condition())
        scores = (self._fact_words.exact if self.exact else self._fact_words.approximate)(text, count, among)
        return {key: scores[key] for key in self._visible_keys(json.dumps([*scores]), visibility)}

    def profile_entries(self, visibility: Visibility) -> list[LedgerEntry]:
        """The profile, oldest first. Whoever sees every scope is no one user, and gets the shared one."""
        condition, values = visibility.condition()
        profile = "key IN (SELECT fact FROM profile WHERE scope IN ('', ?))"
        return self.entries(f"{profile} AND {condition}", visibility.view.scope or "", *values)

    def rivals(self, key: int, visibility: Visibility) -> list[int]:
        """The latest other facts that make a claim on one of this fact's topics."""
        sql = """SELECT DISTINCT other.fact FROM claims AS claim JOIN claims AS other USING (topic, scope)
                 WHERE claim.fact = ?1 AND other.fact != ?1 ORDER BY 1 DESC LIMIT ?2"""
        return self._visible_keys(json.dumps(self.database.column(sql, key, _RIVALS)), visibility)

    def listed_id(self, key: int) -> str | None:
        """Its id in the searchable layer, which differs from the fact's where another fact has that."""
        id: str | None = self.database.value("SELECT listed FROM facts WHERE key = ?", key)
        return id

    def _visible_keys(self, keys: str, visibility: Visibility) -> list[int]:
        condition, values = visibility.condition()
        if visibility.view.is_filtered:
            return [
                e.key
                for e in self.entries(f"key {LISTED} AND {condition}", keys, *values)
                if visibility.view.admits(e.fields)
            ]
        return self.database.column(f"SELECT key FROM facts WHERE key {LISTED} AND {condition}", keys, *values)

    def matching(self, text: str) -> Iterable[int]:
        """Keys of the ledger's facts that share words with the text, best first."""
        if not (expression := match_expression(text)):
            return ()
        rows = self.database.each("SELECT rowid FROM fact_words WHERE fact_words MATCH ? ORDER BY rank", expression)
        return (key for (key,) in rows)

    def routed(self, origin: str) -> dict[str, int]:
        """How often each fact, by hash, stood in this file when it was last routed."""
        return dict(self.database.run("SELECT hash, count FROM routed WHERE origin = ?", origin))

    def exclusive_topics(self, key: int) -> set[str]:
        return set(self.database.column("SELECT topic FROM claims WHERE fact = ? AND exclusive", key))

    def samples(self, most: int) -> list[tuple[float, float, bytes | None, bytes]]:
        """The latest labels under the adapter in use: need, staleness, and each model's features."""
        sql = "SELECT need, stale, small, large FROM samples WHERE version = ? ORDER BY fact DESC LIMIT ?"
        return self.database.run(sql, self.version, most)


def _entry(row: Sequence[Any]) -> LedgerEntry:
    key, id, fact, source, arrived, place, label, by, reason, probe, *time, is_standing, turns = row
    asked = Probe(**_with_tuples(probe)) if probe else None
    fields: list[Any] = [key, id, Fact(**_with_tuples(fact)), source, arrived, place, label, by, reason, asked, *time]
    return LedgerEntry(*fields, is_standing=bool(is_standing), turns=tuple(json.loads(turns)))  # type: ignore[misc]


def _with_tuples(text: str) -> dict[str, Any]:
    return {name: tuple(value) if isinstance(value, list) else value for name, value in json.loads(text).items()}
