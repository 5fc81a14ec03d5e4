"""Reading a fact store. As a `Collection`, it is the searchable layer; the ledger is in the same database."""

import json
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from agentmem_stores.artifact import Array
from agentmem_stores.collection.database import DATABASE
from agentmem_stores.collection.reading import LISTED, Collection
from agentmem_stores.collection.records import View
from agentmem_stores.collection.words import match_expression
from agentmem_stores.errors import InputError
from agentmem_stores.facts import KIND
from agentmem_stores.facts.records import Entry, Probe, Round, clock
from agentmem_stores.identity import ModelIdentity
from agentmem_stores.sources.kinds import Fact

# `listed` is a fact's id in the searchable layer while it is there. `judged_at` is the version that last placed it.
TABLES = """
CREATE TABLE facts (
    key INTEGER PRIMARY KEY AUTOINCREMENT, id TEXT NOT NULL, hash TEXT NOT NULL UNIQUE, scope TEXT NOT NULL,
    fact TEXT NOT NULL, spaced TEXT NOT NULL, source TEXT NOT NULL, arrived TEXT NOT NULL,
    valid_from TEXT, subject TEXT NOT NULL,
    place TEXT NOT NULL DEFAULT 'stored', label TEXT, decided_by TEXT, reason TEXT NOT NULL DEFAULT '', probe TEXT,
    since TEXT NOT NULL DEFAULT '', until TEXT, replaces INTEGER, successor INTEGER,
    judged_at INTEGER NOT NULL DEFAULT 0, mistaken INTEGER NOT NULL DEFAULT 0, listed TEXT
);
CREATE TABLE fact_vectors (fact INTEGER PRIMARY KEY, vector BLOB NOT NULL);
CREATE TABLE claims (
    topic TEXT NOT NULL, fact INTEGER NOT NULL, scope TEXT NOT NULL, value TEXT NOT NULL, exclusive INTEGER NOT NULL,
    since TEXT NOT NULL DEFAULT '', until TEXT, replaces INTEGER, successor INTEGER, PRIMARY KEY (topic, scope, fact)
) WITHOUT ROWID;
CREATE TABLE samples (
    version INTEGER NOT NULL, fact INTEGER NOT NULL, need REAL NOT NULL, stale REAL NOT NULL, small BLOB,
    large BLOB NOT NULL, PRIMARY KEY (version, fact)
);
CREATE TABLE rounds (
    version INTEGER PRIMARY KEY AUTOINCREMENT, last_key INTEGER NOT NULL, checksum TEXT,
    tainted INTEGER NOT NULL DEFAULT 0
);
CREATE TABLE taught (fact INTEGER NOT NULL, version INTEGER NOT NULL, PRIMARY KEY (fact, version)) WITHOUT ROWID;
CREATE TABLE moves (version INTEGER NOT NULL, fact INTEGER NOT NULL, place TEXT NOT NULL, reason TEXT NOT NULL);
CREATE INDEX facts_by_id ON facts (id);
CREATE INDEX facts_by_scope ON facts (scope);
CREATE INDEX facts_by_listing ON facts (listed);
CREATE INDEX facts_due ON facts (until) WHERE listed IS NOT NULL AND until IS NOT NULL;
CREATE INDEX claims_by_fact ON claims (fact);
CREATE VIRTUAL TABLE fact_words USING fts5(
    spaced, content=facts, content_rowid=key, tokenize='porter unicode61 remove_diacritics 2'
);
"""
IN_FORCE = "(until IS NULL OR until > ?)"
"""True of a fact that nothing has superseded by the moment given."""
_ENTRIES = """
SELECT key, id, fact, source, arrived, place, label, decided_by, reason, probe, since, until, replaces, successor
FROM facts
"""


class FactStore(Collection):
    def __init__(self, path: Path, kind: str | None = KIND) -> None:
        if not (path / DATABASE).is_file():
            raise InputError(f"{path} is not a store; make one with `agentmem route FACTS --out {path}`")
        super().__init__(path, kind)

    def entries(self, condition: str = "1", *values: object) -> list[Entry]:
        """In order of arrival. `condition` is SQL over `facts`."""
        return [_entry(row) for row in self.database.run(f"{_ENTRIES} WHERE {condition} ORDER BY key", *values)]

    def entries_of(self, keys: Iterable[int]) -> dict[int, Entry]:
        return {entry.key: entry for entry in self.entries(f"key {LISTED}", json.dumps(list(keys)))}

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
        packed = np.frombuffer(b"".join(rows[key] for key in keys), "<f2")
        return packed.reshape(len(keys), self.space.width).astype(np.float32)

    def matching(self, text: str) -> Iterable[int]:
        """Keys of the ledger's facts that share words with the text, best first."""
        if not (expression := match_expression(text)):
            return ()
        rows = self.database.each("SELECT rowid FROM fact_words WHERE fact_words MATCH ? ORDER BY rank", expression)
        return (key for (key,) in rows)

    def exclusive_topics(self, key: int) -> set[str]:
        return set(self.database.column("SELECT topic FROM claims WHERE fact = ? AND exclusive", key))

    def samples(self, most: int) -> list[tuple[float, float, bytes | None, bytes]]:
        """The latest labels under the adapter in use: need, staleness, and each model's features."""
        sql = "SELECT need, stale, small, large FROM samples WHERE version = ? ORDER BY fact DESC LIMIT ?"
        return self.database.run(sql, self.version, most)


def _entry(row: Sequence[Any]) -> Entry:
    key, id, fact, source, arrived, place, label, by, reason, probe, *time = row
    asked = Probe(**_with_tuples(probe)) if probe else None
    return Entry(key, id, Fact(**_with_tuples(fact)), source, arrived, place, label, by, reason, asked, *time)


def _with_tuples(text: str) -> dict[str, Any]:
    return {name: tuple(value) if isinstance(value, list) else value for name, value in json.loads(text).items()}
