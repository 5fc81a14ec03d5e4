"""The tables of a guideline store. `VERSIONS[n]` takes a store from format n to the next."""

# The `guidelines` table is derived from the others. A finding or a vote with no episode was given by a person.
_FIRST = """
CREATE TABLE settings (name TEXT PRIMARY KEY, value TEXT NOT NULL);
CREATE TABLE episodes (
    id TEXT PRIMARY KEY, task TEXT NOT NULL, outcome TEXT NOT NULL, is_mined INTEGER NOT NULL, recipe TEXT NOT NULL,
    redaction TEXT NOT NULL, copy TEXT NOT NULL, instructions TEXT NOT NULL, identity TEXT NOT NULL, body TEXT NOT NULL
);
CREATE TABLE places (
    episode TEXT NOT NULL, origin TEXT NOT NULL, name TEXT NOT NULL, line INTEGER NOT NULL,
    PRIMARY KEY (episode, origin)
);
CREATE TABLE instructions (hash TEXT PRIMARY KEY, text TEXT NOT NULL);
CREATE TABLE findings (episode TEXT NOT NULL, key TEXT NOT NULL, body TEXT NOT NULL, PRIMARY KEY (episode, key));
CREATE TABLE deltas (
    number INTEGER PRIMARY KEY, episode TEXT NOT NULL, op TEXT NOT NULL, key TEXT NOT NULL, other TEXT NOT NULL,
    UNIQUE (episode, op, key, other)
);
CREATE TABLE links (one TEXT NOT NULL, other TEXT NOT NULL, PRIMARY KEY (one, other));
CREATE TABLE votes (
    key TEXT NOT NULL, voter TEXT NOT NULL, helpful INTEGER NOT NULL, harmful INTEGER NOT NULL, PRIMARY KEY (key, voter)
);
CREATE TABLE held (key TEXT PRIMARY KEY);
CREATE TABLE held_out (hash TEXT PRIMARY KEY);
CREATE TABLE guidelines (id TEXT PRIMARY KEY, body TEXT NOT NULL);
CREATE INDEX episodes_by_task ON episodes (task, id)
"""
OPENING, TIP = "json_extract(identity, '$.states[0]')", "json_extract(identity, '$.tip')"
"""An episode's first state and its tip. SQLite uses their indexes only if a query has these exact expressions."""

# The miners' results are stored, so that a new episode can be mined without reading the others. `mined_topics` says
# which sightings support a mined finding, and `changed` lists the episodes that are yet to be mined.
_SECOND = f"""
CREATE TABLE sightings (
    topic TEXT NOT NULL, task TEXT NOT NULL, episode TEXT NOT NULL, step INTEGER NOT NULL, quote TEXT NOT NULL
);
CREATE TABLE traits (topic TEXT NOT NULL, kind TEXT NOT NULL, value TEXT NOT NULL, episode TEXT NOT NULL);
CREATE TABLE mined (key TEXT PRIMARY KEY, has_stances INTEGER NOT NULL, body TEXT NOT NULL);
CREATE TABLE mined_topics (topic TEXT PRIMARY KEY, key TEXT NOT NULL, place INTEGER NOT NULL);
CREATE TABLE uncounted (episode TEXT PRIMARY KEY);
CREATE TABLE read_earlier (episode TEXT PRIMARY KEY);
CREATE TABLE changed (episode TEXT NOT NULL);
CREATE INDEX sightings_by_topic ON sightings (topic, task, episode);
CREATE INDEX sightings_by_task ON sightings (task, topic);
CREATE INDEX sightings_by_episode ON sightings (episode);
CREATE INDEX traits_by_topic ON traits (topic, kind, value);
CREATE INDEX traits_by_value ON traits (kind, value, topic);
CREATE INDEX traits_by_episode ON traits (episode);
CREATE INDEX places_by_line ON places (origin, line);
CREATE INDEX mined_by_stances ON mined (has_stances);
CREATE INDEX mined_topics_by_key ON mined_topics (key);
CREATE INDEX episodes_by_outcome ON episodes (task, outcome);
CREATE INDEX episodes_by_recipe ON episodes (recipe);
CREATE INDEX episodes_by_redaction ON episodes (redaction, id);
CREATE INDEX episodes_by_opening ON episodes ({OPENING});
CREATE INDEX episodes_by_tip ON episodes ({TIP})
"""
EVERY_EPISODE, WRITTEN = "*", ""
"""Two special entries of the `changed` table.

`EVERY_EPISODE` means that all episodes must be mined again. `WRITTEN` means that the findings which a model or a person
wrote must be grouped or cited again.
"""

_EFFECTS = [
    ("INSERT ON episodes", "NEW.id"),
    ("UPDATE OF outcome, is_mined, body, instructions ON episodes", "NEW.id"),
    ("DELETE ON episodes", f"'{EVERY_EPISODE}'"),
    ("INSERT ON held_out", f"'{EVERY_EPISODE}'"),
    ("UPDATE OF outcome, body ON episodes", f"'{WRITTEN}'"),
    ("UPDATE ON places", f"'{WRITTEN}'"),
    ("INSERT ON places WHEN (SELECT count(*) FROM places WHERE episode = NEW.episode) > 1", f"'{WRITTEN}'"),
    *(
        (f"{event} ON {table}", f"'{WRITTEN}'")
        for table in ("findings", "deltas", "links", "uncounted")
        for event in ("INSERT", "DELETE")
    ),
]
_TRIGGERS = [
    f"CREATE TRIGGER changes_{number} AFTER {event} BEGIN INSERT INTO changed VALUES ({entry}); END"
    for number, (event, entry) in enumerate(_EFFECTS)
]
# From format 3 on, findings and guidelines also have `trouble`, which is 1 where the field is missing.
_THIRD = ["CREATE TABLE repos (episode TEXT NOT NULL, name TEXT NOT NULL, PRIMARY KEY (episode, name))"]
VERSIONS = [_FIRST.split(";"), [*_SECOND.split(";"), *_TRIGGERS], _THIRD]
