"""The tables that a fact store has beside those of a collection."""

# `listed` is a fact's id in the searchable layer while it is there.
# `judged_at` is the version of the adapter that was in use when the fact was routed.
_FIRST_TABLES = """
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

# Format 2 added these tables. A turn's `exchange` is the key of the user's turn that opens its exchange, and `previous`
# is the key of the exchange before. `digest` identifies the turn in a longer copy of its conversation.
# `is_read` means that no model needs to write facts from it any more.
# `routed` counts how often each fact occurred in a file when that file was last routed.
# A fact that was added directly, from no file, has the origin ''.
_SECOND_TABLES = """
CREATE TABLE turns (
    key INTEGER PRIMARY KEY AUTOINCREMENT, id TEXT NOT NULL, scope TEXT NOT NULL, conversation TEXT NOT NULL,
    exchange INTEGER NOT NULL, previous INTEGER, role TEXT NOT NULL, speaker TEXT NOT NULL, date TEXT NOT NULL,
    digest TEXT NOT NULL, occurrence INTEGER NOT NULL, is_read INTEGER NOT NULL, source TEXT NOT NULL,
    metadata TEXT NOT NULL, text TEXT NOT NULL, UNIQUE (id, scope)
);
CREATE TABLE passages (
    key INTEGER PRIMARY KEY AUTOINCREMENT, turn INTEGER NOT NULL, exchange INTEGER NOT NULL, scope TEXT NOT NULL,
    role TEXT NOT NULL, text TEXT NOT NULL, spaced TEXT NOT NULL, vector BLOB NOT NULL
);
CREATE TABLE fact_turns (fact INTEGER NOT NULL, turn INTEGER NOT NULL, PRIMARY KEY (fact, turn)) WITHOUT ROWID;
CREATE TABLE fact_ends (fact INTEGER PRIMARY KEY, until TEXT NOT NULL);
CREATE TABLE profile (fact INTEGER PRIMARY KEY, scope TEXT NOT NULL);
CREATE TABLE routed (
    origin TEXT NOT NULL, hash TEXT NOT NULL, count INTEGER NOT NULL, PRIMARY KEY (origin, hash)
) WITHOUT ROWID;
CREATE VIRTUAL TABLE passage_words USING fts5(
    spaced, content=passages, content_rowid=key, tokenize='porter unicode61 remove_diacritics 2'
);
CREATE INDEX turns_by_conversation ON turns (conversation, scope);
CREATE INDEX turns_by_digest ON turns (digest, scope, conversation);
CREATE INDEX turns_by_scope ON turns (scope, date);
CREATE INDEX turns_by_exchange ON turns (exchange);
CREATE INDEX turns_by_previous ON turns (previous);
CREATE INDEX passages_by_scope ON passages (scope, role);
CREATE INDEX passages_by_exchange ON passages (exchange);
CREATE INDEX fact_turns_by_turn ON fact_turns (turn);
CREATE INDEX profile_by_scope ON profile (scope);
CREATE INDEX facts_by_successor ON facts (successor) WHERE successor IS NOT NULL;
CREATE INDEX facts_unrouted ON facts (key) WHERE label IS NULL
"""

# Format 3 added these. `departures` has the time at which a fact left its files, `tombstones` the digests of what was
# erased, and `taken_entries` the queue's entries that are stored but may not be removed yet.
_THIRD_TABLES = """
CREATE TABLE departures (fact INTEGER PRIMARY KEY, until TEXT NOT NULL);
CREATE TABLE tombstones (digest TEXT PRIMARY KEY, erased TEXT NOT NULL) WITHOUT ROWID;
CREATE TABLE taken_entries (name TEXT PRIMARY KEY) WITHOUT ROWID;
CREATE INDEX routed_by_hash ON routed (hash);
ALTER TABLE turns DROP COLUMN occurrence;
ALTER TABLE rounds DROP COLUMN tainted
"""
ADDED_IN = {2: _SECOND_TABLES.split(";"), 3: _THIRD_TABLES.split(";")}
# A new store takes the same steps as an upgraded one, so that the two cannot differ.
TABLES = ";".join([_FIRST_TABLES, _SECOND_TABLES, _THIRD_TABLES])
