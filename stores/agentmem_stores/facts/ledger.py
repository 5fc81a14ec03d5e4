"""Reading a fact store. As a `Collection`, it is the searchable layer; the ledger is in the same database."""

import json
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any

from agentmem_stores.artifact import Array
from agentmem_stores.atomic import file_state
from agentmem_stores.collection.database import DATABASE, Database
from agentmem_stores.collection.reading import LISTED, Collection
from agentmem_stores.collection.records import View
from agentmem_stores.collection.words import RowFilter, WordRanker, match_expression, spaced
from agentmem_stores.errors import AgentmemError, InputError
from agentmem_stores.facts import FORMAT, KIND
from agentmem_stores.facts.records import LedgerEntry, Probe, Round, RouterSample, clock, fact_from_json, with_tuples
from agentmem_stores.facts.schema import upgrade_copy
from agentmem_stores.facts.turns import Turns
from agentmem_stores.facts.vector_scan import VectorScan, unpacked
from agentmem_stores.identity import ModelIdentity

_RIVALS = 8  # the latest facts on a topic that recall shows beside one that it found
IN_FORCE = "(until IS NULL OR until > ?)"
"""This SQL is true of a fact that has not ended by the moment given."""
_ENTRIES = """
SELECT key, id, fact, source, arrived, place, label, decided_by, reason, probe, since, until, replaces, successor,
    key IN (SELECT fact FROM profile),
    (SELECT json_group_array(turns.id) FROM fact_turns CROSS JOIN turns ON turns.key = turn WHERE fact = facts.key)
FROM facts
"""


def facts_in(view: View, table: str = "facts") -> tuple[str, list[str]]:
    """Return a SQL condition for the facts of a view's scopes. No scope sees one from an ownerless chat."""
    in_scope, values = view.scope_condition(table)
    if not view.scope:
        return in_scope, values
    is_shared = "NOT EXISTS (SELECT 1 FROM fact_turns WHERE fact_turns.fact = facts.key)"
    return f"{in_scope} AND (+facts.scope > '' OR {is_shared})", values


@dataclass(frozen=True)
class Visibility:
    """Which facts a reader sees: those of `view` that hold at `moment`.

    `is_layer` limits them to the searchable layer and, `with_learned`, the facts in the model's weights. Turns after
    `moment` are hidden only if `is_past`, since another machine's clock may run ahead.
    """

    view: View
    moment: str
    is_layer: bool = False
    is_past: bool = False
    with_learned: bool = False

    @property
    def turns_until(self) -> str | None:
        return self.moment if self.is_past else None

    def condition(self) -> tuple[str, list[str]]:
        """Return a SQL condition on `facts`, and its parameters. The view's filters are not part of it."""
        in_scope, values = facts_in(self.view, "+facts")  # the plus keeps SQLite from walking a whole scope
        or_learned = " OR place != 'stored'" if self.with_learned else ""
        in_layer = f" AND (listed IS NOT NULL{or_learned})" if self.is_layer else ""
        return f"{in_scope} AND since <= ? AND {IN_FORCE}{in_layer}", [*values, self.moment, self.moment]


class FactStore(Collection):
    """A fact store, open for reading. A fact is named by its key, which is its order of arrival."""

    _upgrades_the_file = False

    def __init__(self, path: Path, kind: str | None = KIND) -> None:
        if not (path / DATABASE).is_file():
            raise InputError(f"{path} is not a store; make one with `agentmem route FACTS --out {path}`")
        super().__init__(path, kind)
        if self.is_of_earlier_format and not self._upgrades_the_file:
            self.database.read_as_upgraded(upgrade_copy)
        vectors = "SELECT key, scope, vector FROM facts CROSS JOIN fact_vectors ON fact_vectors.fact = key"
        self._nearby = VectorScan(self.database, self.space.width, vectors, shares_unscoped=True)
        self._fact_words = WordRanker(self.database, "fact_words", "facts")
        self.files = RoutedFiles(self.database)
        self.turns = Turns(self.database, self.space.width)

    @property
    def is_of_earlier_format(self) -> bool:
        return bool(self.database.setting("format", int) < FORMAT)

    def drop_cached_vectors(self, scope: str) -> None:
        self._nearby.drop(scope)
        self.turns.drop_cached_vectors(scope)

    def entries(self, condition: str = "1", *values: object) -> list[LedgerEntry]:
        """Return the facts that meet a SQL `condition` on `facts`, in order of arrival."""
        return [_entry(row) for row in self.database.run(f"{_ENTRIES} WHERE {condition} ORDER BY key", *values)]

    def entries_of(self, keys: Iterable[int]) -> dict[int, LedgerEntry]:
        return {entry.key: entry for entry in self.entries(f"key {LISTED}", json.dumps(list(keys)))}

    def entries_named(self, ids: Sequence[str], scope: str | None) -> list[LedgerEntry]:
        """Return every version of these ids. An id that occurs in several scopes needs `scope`."""
        found: dict[int, LedgerEntry] = {}
        for id in ids:
            named = "(id = ?1 OR (id, scope) IN (SELECT id, scope FROM facts WHERE listed = ?1))"
            if not (entries := self.entries(f"{named} AND (?2 IS NULL OR scope = ?2)", id, scope)):
                raise InputError(f"{self.path} has no fact {id!r}" + (f" in the scope {scope!r}" if scope else ""))
            if len({entry.fact.scope for entry in entries}) > 1:
                raise InputError(f"{id!r} names facts in several scopes; give --scope NAME, or --scope '' for none")
            found |= {entry.key: entry for entry in entries}
        return list(found.values())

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
        """Return the identity and last known location of the answering `model`, or of the router's `small` one."""
        if not (fields := self.database.setting(role, dict)):
            return None
        return ModelIdentity(fields["name"], fields["fingerprint"]), fields["location"]

    def rounds(self) -> list[Round]:
        rows = self.database.run("SELECT version, last_key, checksum FROM rounds ORDER BY version")
        return [Round(*row) for row in rows]

    @property
    def version(self) -> int:
        """The version of the adapter in use, or 0 for the base model. A number is never used twice."""
        return int(self.database.value("SELECT coalesce(max(version), 0) FROM rounds"))

    @property
    def state(self) -> tuple[int, str | None]:
        """The adapter's version and the model's fingerprint. A routing verdict is valid only while they stay."""
        with self.reading():
            model = self.model()
            return self.version, model[0].fingerprint if model else None

    @property
    def label_count(self) -> int:
        """The number of probed facts that a router can learn from, under the adapter in use."""
        return int(self.database.value("SELECT count(*) FROM samples WHERE version = ?", self.version))

    @property
    def size(self) -> int:
        return int(self.database.value("SELECT count(*) FROM facts"))

    @property
    def last_key(self) -> int:
        """The key of the newest fact, or 0 if there is none."""
        return int(self.database.value("SELECT coalesce(max(key), 0) FROM facts"))

    @property
    def router(self) -> str | None:
        """The kind of router that last routed facts here, if that was recorded."""
        is_recorded = self.database.value("SELECT count(*) FROM settings WHERE name = 'router'")
        return str(self.database.setting("router", str)) if is_recorded else None

    @property
    def unteachable_to(self) -> int:
        """The last key that a consolidation saw when it found nothing to train on."""
        return int(self.database.setting("unteachable_to", int))

    def now(self) -> str:
        """Return the time, but never one before the last arrival, which a machine with another clock may have set."""
        return max(clock(), self.database.value("SELECT arrived FROM facts ORDER BY key DESC LIMIT 1") or "")

    def visible(self, view: View, moment: str) -> list[int]:
        """Return the keys of the ledger's facts that hold at `moment` in the view's scopes."""
        condition, values = Visibility(view, moment).condition()
        return self.database.column(f"SELECT key FROM facts WHERE {condition} ORDER BY key", *values)

    def ledger_vectors(self, keys: Sequence[int]) -> Array:
        """Return the vectors [N, width] of the facts with these keys."""
        rows = dict(self.database.run(f"SELECT fact, vector FROM fact_vectors WHERE fact {LISTED}", json.dumps(keys)))
        return unpacked(self.database, [rows.get(key, b"") for key in keys], self.space.width)

    def nearest_facts(self, query: Array, count: int, visibility: Visibility) -> dict[int, float]:
        """Return the `count` highest dot products of visible facts with `query` [width], by key."""
        return self._nearby.nearest(query, count, visibility.view, lambda keys: self._visible_keys(keys, visibility))

    def facts_with_words(self, text: str, count: int, visibility: Visibility) -> dict[int, float]:
        """Return the best BM25 scores of visible facts, by key."""
        row_filter = RowFilter("CROSS JOIN facts ON key = fact_words.rowid", *visibility.condition())
        scores = (self._fact_words.exact if self.exact else self._fact_words.approximate)(text, count, row_filter)
        return {key: scores[key] for key in self._visible_keys(json.dumps([*scores]), visibility)}

    def profile_entries(self, visibility: Visibility) -> list[LedgerEntry]:
        """Return the facts that are shown for every question, oldest first.

        A view of all scopes belongs to no single user, so it gets only the shared profile.
        """
        condition, values = visibility.condition()
        profile = "key IN (SELECT fact FROM profile WHERE scope IN ('', ?))"
        return self.entries(f"{profile} AND {condition}", visibility.view.scope or "", *values)

    def rivals(self, key: int, visibility: Visibility) -> list[int]:
        """Return the keys of the latest other facts that make a claim on one of this fact's topics."""
        sql = """SELECT DISTINCT other.fact FROM claims AS claim JOIN claims AS other USING (topic, scope)
                 WHERE claim.fact = ?1 AND other.fact != ?1 ORDER BY 1 DESC LIMIT ?2"""
        return self._visible_keys(json.dumps(self.database.column(sql, key, _RIVALS)), visibility)

    def listed_id(self, key: int) -> str | None:
        """Return a fact's id in the searchable layer, which gets a suffix if another fact there has the same id."""
        id: str | None = self.database.value("SELECT listed FROM facts WHERE key = ?", key)
        return id

    def _visible_keys(self, keys: str, visibility: Visibility) -> list[int]:
        condition, values = visibility.condition()
        if visibility.view.is_filtered:
            entries = self.entries(f"key {LISTED} AND {condition}", keys, *values)
            return [entry.key for entry in entries if visibility.view.admits(entry.fields)]
        return self.database.column(f"SELECT key FROM facts WHERE key {LISTED} AND {condition}", keys, *values)

    def matching(self, text: str) -> Iterable[int]:
        """Yield the keys of the ledger's facts that share words with the text, best first."""
        if not (expression := match_expression(text)):
            return ()
        rows = self.database.each("SELECT rowid FROM fact_words WHERE fact_words MATCH ? ORDER BY rank", expression)
        return (key for (key,) in rows)

    def with_phrase(self, text: str, scope: str) -> list[int]:
        """Return the keys of a scope's facts, and of the shared ones, that have these words in this order."""
        phrase = '"{}"'.format((spaced(text) or text).replace('"', " "))
        sql = """SELECT key FROM fact_words CROSS JOIN facts ON key = fact_words.rowid
                 WHERE fact_words MATCH ? AND scope IN ('', ?) ORDER BY length(facts.spaced)"""
        return self.database.column(sql, phrase, scope)

    def hashes_on(self, topics: Iterable[tuple[str, str]]) -> set[str]:
        """Return the hashes of the facts that make an exclusive claim on one of these (topic, scope) pairs."""
        sql = """SELECT hash FROM claims JOIN facts ON key = claims.fact
                 WHERE topic = ? AND claims.scope = ? AND exclusive"""
        return {hash for pair in topics for hash in self.database.column(sql, *pair)}

    def exclusive_topics(self, key: int) -> set[str]:
        return set(self.database.column("SELECT topic FROM claims WHERE fact = ? AND exclusive", key))

    def samples(self, most: int, probed_first: bool = False) -> dict[int, RouterSample]:
        """Return the router's latest training examples under the adapter in use, by key.

        With `probed_first`, those from audits never push out the others.
        """
        sql = (
            "SELECT key, need, stale, small, large FROM samples JOIN facts ON key = samples.fact WHERE version = ? "
            "ORDER BY ? AND decided_by = 'audit', key DESC LIMIT ?"
        )
        return {key: RouterSample(*row) for key, *row in self.database.run(sql, self.version, probed_first, most)}


def store_watcher(path: Path) -> Callable[[], object]:
    """Return a function whose value changes with the store's file, its id, its adapter or its model.

    New facts and turns do not change it, since an open store sees those by itself.
    """

    @lru_cache(maxsize=1)  # the store is opened only after a write
    def identity(state: tuple[int, int, int] | None) -> object:
        with suppress(AgentmemError, OSError), FactStore(path) as store:
            return state and state[0], store.database.setting("id", str), store.state
        return state

    return lambda: identity(file_state(path / DATABASE))


def _entry(row: Sequence[Any]) -> LedgerEntry:
    key, id, fact, source, arrived, place, label, by, reason, probe, *time, is_standing, turns = row
    routing = (place, label, by, reason, Probe(**with_tuples(probe)) if probe else None)
    fields: list[Any] = [key, id, fact_from_json(fact), source, arrived, *routing, *time]
    return LedgerEntry(*fields, is_standing=bool(is_standing), turns=tuple(json.loads(turns)))  # type: ignore[misc]


class RoutedFiles:
    """Which facts were in which files, when each file was last routed. A file is named by its origin."""

    def __init__(self, database: Database) -> None:
        self._database = database

    def counts(self, origin: str) -> dict[str, int]:
        """Return how often each fact, by hash, occurred in this file when the file was last routed."""
        return dict(self._database.run("SELECT hash, count FROM routed WHERE origin = ?", origin))

    def origins(self) -> list[str]:
        """Return the files that facts were routed from. This takes one step for each file, and not for each fact."""
        sql = """WITH RECURSIVE files(origin) AS (
                     SELECT '' UNION ALL
                     SELECT (SELECT min(origin) FROM routed WHERE origin > files.origin) FROM files
                     WHERE origin IS NOT NULL
                 ) SELECT origin FROM files WHERE origin > ''"""
        return self._database.column(sql)

    def origins_of(self, hash: str) -> list[str]:
        return self._database.column("SELECT origin FROM routed WHERE hash = ?", hash)

    def rows(self, origins: Iterable[str], scope: str | None, now: str) -> list[tuple[str, str, int, bool]]:
        """Return (origin, hash, count, whether the fact has not ended) for these files' facts, or only a scope's."""
        sql = f"""SELECT origin, hash, count, until IS NULL OR until > ? FROM routed CROSS JOIN facts USING (hash)
                  WHERE origin {LISTED} AND (?3 IS NULL OR scope = ?3)"""
        return self._database.run(sql, now, json.dumps([*origins]), scope)

    def departed_keys(self, keys: Iterable[int]) -> set[int]:
        return set(self._database.column(f"SELECT fact FROM departures WHERE fact {LISTED}", json.dumps([*keys])))
