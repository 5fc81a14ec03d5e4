"""Changing a fact store. Each change to the ledger updates the searchable layer in the same transaction."""

import json
import shutil
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from pathlib import Path

import numpy as np

from agentmem_stores.artifact import Array
from agentmem_stores.collection.database import create_database
from agentmem_stores.collection.reading import LISTED
from agentmem_stores.collection.records import Chunk, Record, Space
from agentmem_stores.collection.words import spaced
from agentmem_stores.collection.writing import CollectionWriter, write_lock
from agentmem_stores.facts import FORMAT, KIND
from agentmem_stores.facts.erasure_marks import ErasureMarks, fact_mark
from agentmem_stores.facts.ledger import IN_FORCE, FactStore
from agentmem_stores.facts.new_turns import next_key
from agentmem_stores.facts.records import (
    KNOWN,
    NON_WRITE,
    STORED,
    WRITE_NEW,
    Claim,
    LedgerEntry,
    Probe,
    RouterSample,
    Verdict,
    fact_hash,
    store_marks,
    with_marks,
)
from agentmem_stores.facts.schema import TABLES, upgrade
from agentmem_stores.facts.timeline import settle, timelines_of, unroute
from agentmem_stores.facts.turns import IS_CURRENT
from agentmem_stores.hashing import content_hash
from agentmem_stores.identity import ModelIdentity
from agentmem_stores.sources.kinds import Fact

ADAPTERS = "adapters"
"""The folder, within a store, that has a folder for each version of the adapter."""
_OUT_OF_STEP = f"key {LISTED} AND (listed IS NOT NULL) != (place = 'stored' AND {IN_FORCE})"
_FROM_A_TURN = (WRITE_NEW, "rule", "it was taken from a conversation")


@dataclass(frozen=True)
class Arrival:
    """A fact on its way into the ledger.

    `subject` is the record's subject, normalised for comparison, or empty. `turn` is the key of the turn that the fact
    was taken from. `returns` means that the ledger has the fact already, and that it is now stated again after a later
    fact.
    """

    fact: Fact
    source: str
    subject: str
    claims: Sequence[Claim]
    turn: int | None = None
    returns: bool = False


def create_store(path: Path, space: Space) -> None:
    create_database(path, KIND, space, {"model": {}, "small": {}, "unteachable_to": 0}, TABLES)


@contextmanager
def open_writer(path: Path) -> Iterator["FactWriter"]:
    """Lock the store for writing. Hold the lock only for a change, and never while a model runs."""
    FactStore(path).close()  # this refuses a missing store before the lock would create its folder
    with write_lock(path), FactWriter(path, KIND) as writer:
        writer.upgrade()
        writer.remove_unlisted_adapters()
        yield writer


class FactWriter(CollectionWriter, FactStore):
    _upgrades_the_file = True

    @contextmanager
    def change(self, *, erase: bool = False) -> Iterator[set[int]]:
        """Run the block as one transaction, which ends by updating the searchable layer.

        The caller adds to the yielded set the key of each fact whose place or time it changes.
        """
        touched: set[int] = set()
        with self._changing(erase=erase):
            yield touched
            now = self.now()
            touched.update(self.database.column("SELECT key FROM facts WHERE listed IS NOT NULL AND until <= ?", now))
            self._relist(self.entries(_OUT_OF_STEP, json.dumps(sorted(touched)), now))
        self.remove_unlisted_adapters()

    def remove_unlisted_adapters(self) -> None:
        """Delete retired adapters, and whatever a killed writer left."""
        listed = {str(round.version) for round in self.rounds() if round.checksum}
        for folder in (self.path / ADAPTERS).glob("*"):
            if folder.name.isdecimal() and folder.name not in listed:
                shutil.rmtree(folder)

    def upgrade(self) -> None:
        if self.is_of_earlier_format:
            with self.change() as touched:
                touched |= upgrade(self.database)
                self.database.set("format", FORMAT)

    def add(self, arrivals: Sequence[Arrival], vectors: Array) -> None:
        """Add facts to the ledger. Each is searchable from now on, until routing shows that it need not be."""
        with self.change() as touched:
            touched |= self.insert(arrivals, vectors)

    def insert(self, arrivals: Sequence[Arrival], vectors: Array) -> set[int]:
        """Do what `add` does, inside an open `change`. Return the keys to add to that change's set."""
        execute, keys, topics, now = self.database.connection.execute, [], set(), self.now()
        for arrival, vector in zip(arrivals, vectors.astype("<f2"), strict=True):
            fact, hash, scope = arrival.fact, fact_hash(arrival.fact), arrival.fact.scope or ""
            if arrival.returns:  # hashes are unique, so the earlier arrival gives up its hash
                execute("UPDATE facts SET hash = hash || '@' || key WHERE hash = ?", (hash,))
            elif known := execute("SELECT key FROM facts WHERE hash = ?", (hash,)).fetchone():
                sql = "INSERT OR IGNORE INTO fact_turns SELECT fact, ?1 FROM fact_turns WHERE fact = ?2 AND ?1"
                execute(sql, (arrival.turn, *known))
                continue
            words, id = spaced(fact.text) or fact.text, fact.id or f"f-{hash[:12]}"
            row = (id, hash, scope, json.dumps(vars(fact)), words, arrival.source, now, fact.valid_from)
            execute(
                "INSERT INTO facts (key, id, hash, scope, fact, spaced, source, arrived, valid_from, subject) "
                "VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?)",
                (key := next_key(self.database), *row, arrival.subject),
            )
            execute("INSERT INTO fact_vectors VALUES (?, ?)", (key, vector.tobytes()))
            execute("INSERT INTO fact_words (rowid, spaced) VALUES (?, ?)", (key, words))
            for claim in arrival.claims:
                execute(
                    "INSERT OR IGNORE INTO claims (topic, fact, scope, value, exclusive) VALUES (?, ?, ?, ?, ?)",
                    (claim.topic, key, scope, json.dumps(claim.values), claim.exclusive),
                )
            if arrival.turn:
                execute("INSERT INTO fact_turns VALUES (?, ?)", (key, arrival.turn))
                execute("UPDATE facts SET label = ?, decided_by = ?, reason = ? WHERE key = ?", (*_FROM_A_TURN, key))
            store_marks(self.database, key, fact)
            keys.append(key)
            topics |= {(claim.topic, scope) for claim in arrival.claims if claim.exclusive}
        ErasureMarks(self.database).remove(fact_mark(fact_hash(arrival.fact)) for arrival in arrivals)
        return settle(self.database, sorted(topics), keys)

    def amend(self, facts: Mapping[int, Fact]) -> None:
        """Give facts, by key, the `valid_until` and the `profile` that their records have now."""
        with self.change() as touched:
            for key, entry in self.entries_of(facts).items():
                fact = with_marks(facts[key], entry.fact)
                self.database.run("UPDATE facts SET fact = ? WHERE key = ?", json.dumps(vars(fact)), key)
                for table in ("fact_ends", "profile"):
                    self.database.run(f"DELETE FROM {table} WHERE fact = ?", key)
                store_marks(self.database, key, fact)
                touched |= settle(self.database, (), [key])
            unroute(self.database, touched)

    def keep_beside(self, keys: Collection[int], version_topics: Collection[str]) -> None:
        """Stop these facts from superseding others and from being superseded, except on `version_topics`.

        Those are the topics that tie together the versions of one id.
        """
        listed, database = (json.dumps([*keys]), json.dumps([*version_topics])), self.database
        their_claims = f"exclusive AND fact {LISTED} AND topic NOT {LISTED}"
        with self.change() as touched:
            topics = database.run(f"SELECT DISTINCT topic, scope FROM claims WHERE {their_claims}", *listed)
            loosened = "exclusive = 0, since = '', until = NULL, replaces = NULL, successor = NULL"
            database.run(f"UPDATE claims SET {loosened} WHERE {their_claims}", *listed)
            ended = database.column(f"SELECT key FROM facts WHERE successor {LISTED}", listed[0])
            touched |= settle(database, topics, keys)
            unroute(self.database, [*ended, *keys])

    def note_routed(self, counts: Mapping[tuple[str, str], int | None]) -> None:
        """Record how often a fact occurs in a file, by (origin, hash). None means that it has left."""
        executemany = self.database.connection.executemany
        with self.database.transaction(write=True):
            executemany("DELETE FROM routed WHERE origin = ? AND hash = ?", counts)
            executemany(
                "INSERT INTO routed VALUES (?, ?, ?)", ((*row, n) for row, n in counts.items() if n is not None)
            )

    def follow_files(self, departed: Collection[str], returned: Collection[int]) -> None:
        """End the facts with the `departed` hashes, and let those with the `returned` keys hold again."""
        # A fact that was said again later has earlier arrivals, whose hashes end in @ and their key.
        arrivals = "SELECT key FROM facts WHERE hash = ?1 OR hash BETWEEN ?1 || '@' AND ?1 || 'A'"
        with self.change() as touched:
            touched |= self.end([key for hash in departed for key in self.database.column(arrivals, hash)], returned)

    def follow_edits(self, turns: Collection[int]) -> set[int]:
        """Let each fact that was taken from one of these turns hold only if a turn that no edit replaced states it."""
        sql = f"""SELECT fact, max({IS_CURRENT}) FROM fact_turns JOIN turns ON turns.key = fact_turns.turn
                  WHERE fact IN (SELECT fact FROM fact_turns WHERE turn {LISTED}) GROUP BY fact"""
        is_stated = dict(self.database.run(sql, json.dumps([*turns])))
        stated = {key for key in is_stated if is_stated[key]}
        return self.end(is_stated.keys() - stated, self.files.departed_keys(stated))

    def end(self, keys: Collection[int], returned: Collection[int] = ()) -> set[int]:
        """End some facts and let others hold again, inside an open `change`. Return the keys to add to its set."""
        database, now = self.database, self.now()
        database.connection.executemany("INSERT OR IGNORE INTO departures VALUES (?, ?)", ((k, now) for k in keys))
        database.run(f"DELETE FROM departures WHERE fact {LISTED}", json.dumps([*returned]))
        topics = timelines_of(database, [*keys, *returned])
        superseded = [entry.key for entry in self.entries_superseded_by(keys)]
        touched = settle(database, topics, [*keys, *returned])
        revived = [key for key, entry in self.entries_of([*superseded, *returned]).items() if not entry.until]
        unroute(database, revived)
        return touched

    def judge(self, verdicts: Mapping[int, Verdict], samples: Mapping[int, RouterSample]) -> None:
        """Store routing verdicts and the router's new training examples. Facts forgotten meanwhile are skipped."""
        with self.change() as touched:
            version = self.version
            for key in self.surviving(verdicts):
                verdict = verdicts[key]
                self.database.run(
                    "UPDATE facts SET place = ?, label = ?, decided_by = ?, reason = ?, mistaken = ?, judged_at = ? "
                    "WHERE key = ?",
                    KNOWN if verdict.label == NON_WRITE else STORED,
                    *(verdict.label, verdict.by, verdict.reason, verdict.mistaken, version, key),
                )
                self.keep_probe(key, verdict.probe)
                if sample := samples.get(key):
                    self.database.run(
                        "INSERT OR REPLACE INTO samples VALUES (?, ?, ?, ?, ?, ?)", version, key, *vars(sample).values()
                    )
                touched.add(key)

    def surviving(self, keys: Collection[int]) -> list[int]:
        """Return those of these facts that still exist, after a model has worked on them.

        If any was forgotten meanwhile, empty the cache, which may now hold replies about it.
        """
        found = self.database.column(f"SELECT key FROM facts WHERE key {LISTED}", json.dumps(list(keys)))
        if len(found) < len(keys):
            shutil.rmtree(self.cache.folder, ignore_errors=True)
        return found

    def keep_probe(self, key: int, probe: Probe | None) -> None:
        if probe:
            self.database.run("UPDATE facts SET probe = ? WHERE key = ?", json.dumps(asdict(probe)), key)

    def set_model(self, role: str, identity: ModelIdentity, location: str) -> None:
        """Record the `model` or the `small` one. Another model drops the router's examples, which do not carry over."""
        with self.database.transaction(write=True):
            if (known := self.model(role)) is None or known[0].fingerprint != identity.fingerprint:
                self.database.run("DELETE FROM samples")
            self.database.set(role, vars(identity) | {"location": location})

    def unroute(self, keys: Collection[int]) -> None:
        """Make these facts searchable and unrouted again, as a change of its own."""
        with self.change() as touched:
            unroute(self.database, keys)
            touched.update(keys)

    def set_router(self, name: str) -> None:
        self.database.set("router", name)

    def set_unteachable_to(self, last_key: int) -> None:
        self.database.set("unteachable_to", last_key)

    def unlist(self, keys: Iterable[int]) -> None:
        listed = json.dumps(list(keys))
        self._delete(self.database.column(f"SELECT listed FROM facts WHERE key {LISTED} AND listed > ''", listed))
        self.database.run(f"UPDATE facts SET listed = NULL WHERE key {LISTED}", listed)

    def _relist(self, entries: Sequence[LedgerEntry]) -> None:
        """Remove from the searchable layer those of these facts that are in it, and add those that are not."""
        keys = json.dumps([entry.key for entry in entries])
        leaving = set(self.database.column(f"SELECT key FROM facts WHERE key {LISTED} AND listed > ''", keys))
        self.unlist(leaving)
        coming = [entry for entry in entries if entry.key not in leaving]
        by_text = {content_hash(entry.fact.text): entry.key for entry in coming}
        if hashes := sorted(by_text.keys() - self.known_vectors(list(by_text))):
            vectors = self.ledger_vectors([by_text[hash] for hash in hashes])
            self.add_vectors(hashes, vectors / np.maximum(np.linalg.norm(vectors, axis=1, keepdims=True), 1e-12))
        self._put(map(self._listing, coming))

    def _listing(self, entry: LedgerEntry) -> tuple[Record, list[Chunk]]:
        fact, name = entry.fact, entry.id
        while self.record(name):  # two scopes may use one id, and so may a fact and its future version
            name += f"@{entry.key}"
        self.database.run("UPDATE facts SET listed = ? WHERE key = ?", name, entry.key)
        metadata = fact.extra | {"subject": fact.subject, "relation": fact.relation}
        record = Record(name, fact_hash(fact), scope=fact.scope or "", metadata=metadata, source=entry.source)
        return record, [Chunk(fact.text, "", 0, content_hash(fact.text))]
