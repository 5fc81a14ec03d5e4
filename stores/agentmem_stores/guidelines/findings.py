"""The findings, and the guidelines that were derived from them, before votes and the review file are applied.

A finding that a model or a person wrote is filed under the episode that it came from, or under "" if there is none.
An agent's are under "agent:" and the episode.
A mined finding rests on the sightings of some topics. Links and deltas change how findings are grouped: a link says
that two are paraphrases, and a delta updates, merges or removes a guideline.
"""

import json
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import asdict, dataclass
from typing import Any

from agentmem_stores.collection.reading import LISTED
from agentmem_stores.guidelines.database import GuidelineStore, compact_json
from agentmem_stores.guidelines.episodes import episode_repos
from agentmem_stores.guidelines.records import Evidence, Finding, Guideline, Source
from agentmem_stores.guidelines.sightings import Topic, listed, topic_name, topics_named

_SUPPORTING = "FROM mined_topics JOIN sightings USING (topic)"
"""Joins each mined finding's `key` to the sightings that support it."""

_UNSTORED_FIELDS = ("support", "tasks", "repos", "concern")


# The findings that a model or a person wrote.


def put_findings(store: GuidelineStore, episode: str, findings: Iterable[Finding]) -> None:
    for finding in findings:
        row = (episode, finding.key, _encode_finding(finding))
        if not store.value("SELECT 1 FROM findings WHERE episode = ? AND key = ? AND body = ?", *row):
            store.run("INSERT OR REPLACE INTO findings VALUES (?, ?, ?)", *row)


def replace_findings(store: GuidelineStore, episode: str, findings: Iterable[Finding]) -> None:
    store.run("DELETE FROM findings WHERE episode = ?", episode)
    put_findings(store, episode, findings)


def read_findings(store: GuidelineStore) -> Iterator[tuple[str, Finding]]:
    """Yield (episode, finding) pairs, sorted by the finding's key."""
    with store.decoding():
        for episode, body in store.run("SELECT episode, body FROM findings ORDER BY key, episode"):
            yield episode, _decode_finding(body)


def delete_findings_from(store: GuidelineStore, episodes: set[str]) -> None:
    """Delete the findings that were extracted from these episodes, and the findings that quote them."""
    for episode, finding in list(read_findings(store)):
        if episode in episodes or any(evidence.episode in episodes for evidence in finding.evidence):
            store.run("DELETE FROM findings WHERE episode = ? AND key = ?", episode, finding.key)


def is_cited(store: GuidelineStore, episode: str) -> bool:
    return bool(store.value("SELECT 1 FROM findings WHERE instr(body, ?) LIMIT 1", episode))


def has_finding(store: GuidelineStore, key: str) -> bool:
    """Return whether any finding has this key, be it written or mined."""
    return bool(store.value("SELECT 1 FROM mined WHERE key = ?1 UNION SELECT 1 FROM findings WHERE key = ?1", key))


# The findings that the miners made.


@dataclass(frozen=True)
class MinedFinding:
    """A finding whose evidence is the sightings of `topics`.

    If an episode has sightings of several of these topics, the one of the earliest topic is cited.
    """

    finding: Finding
    topics: Sequence[Topic]


def put_mined(store: GuidelineStore, mined: MinedFinding) -> None:
    finding = mined.finding
    row = (finding.key, bool(finding.stances), _encode_finding(finding))
    store.run("INSERT OR IGNORE INTO mined VALUES (?, ?, ?)", *row)
    for index, topic in enumerate(mined.topics):
        store.run("INSERT INTO mined_topics VALUES (?, ?, ?)", topic_name(topic), finding.key, index)


def read_mined(store: GuidelineStore, keys: Sequence[str] | None = None) -> list[Finding]:
    """Return the mined findings with these keys, or all of them, sorted by key."""
    condition, parameters = _among("key", keys)
    bodies = store.column(f"SELECT body FROM mined WHERE {condition} ORDER BY key", *parameters)
    with store.decoding():
        return [*map(_decode_finding, bodies)]


def delete_mined(store: GuidelineStore, topics: Collection[Topic]) -> set[str]:
    """Delete the findings that rest on these topics, and return their keys."""
    keys = set(store.column(f"DELETE FROM mined_topics WHERE topic {LISTED} RETURNING key", listed(topics)))
    store.run(f"DELETE FROM mined WHERE key {LISTED}", json.dumps([*keys]))
    return keys


def reset_mining(store: GuidelineStore) -> None:
    """Delete all sightings and mined findings, and the list of episodes that do not count."""
    for table in ("sightings", "traits", "mined", "mined_topics", "uncounted"):
        store.run(f"DELETE FROM {table}")


def topics_sharing_a_finding(store: GuidelineStore, topics: Collection[Topic]) -> set[Topic]:
    """Return all topics of the findings that rest on any of these topics."""
    keys = f"SELECT key FROM mined_topics WHERE topic {LISTED}"
    return topics_named(store.column(f"SELECT topic FROM mined_topics WHERE key IN ({keys})", listed(topics)))


def keys_with_stances(store: GuidelineStore) -> list[str]:
    """Return the keys of the mined findings that take a side, and so may conflict with another."""
    return store.column("SELECT key FROM mined WHERE has_stances = 1")


def keys_mined_from(store: GuidelineStore, source: Source, type: str) -> list[str]:
    """Return the keys of the findings of this type that were mined from the step that `source` cites."""
    sql = f"""SELECT key FROM mined WHERE json_extract(body, '$.type') = ?
              AND key IN (SELECT key {_SUPPORTING} WHERE episode = ? AND step = ?)"""
    return store.column(sql, type, source.episode, source.step)


def count_supporting_tasks(store: GuidelineStore, keys: Sequence[str], other_tasks: Sequence[str]) -> int:
    """Count the distinct tasks among `other_tasks` and the tasks that support these mined findings."""
    sql = f"SELECT count(*) FROM (SELECT task {_SUPPORTING} WHERE key {LISTED} UNION SELECT value FROM json_each(?))"
    return int(store.value(sql, json.dumps(keys), json.dumps(other_tasks)))


def example_episodes(store: GuidelineStore, keys: Sequence[str], limit: int) -> Iterator[tuple[str, str]]:
    """Yield (task, episode) for the first `limit` tasks of each topic that supports these findings."""
    sql = "SELECT task, min(episode) FROM sightings WHERE topic = ? GROUP BY task ORDER BY task LIMIT ?"
    for topic in store.column(f"SELECT topic FROM mined_topics WHERE key {LISTED}", json.dumps(keys)):
        yield from store.run(sql, topic, limit)


def _mined_sources(store: GuidelineStore) -> dict[str, list[Source]]:
    """Return each mined finding's sources, by its key. Store format 1 kept them in the guidelines' rows instead."""
    if store.setting("format", int) == 1:
        return {}
    # When a query selects min(), SQLite takes the other columns from the row that has the least value.
    sql = f"""WITH seen AS (SELECT key, step, quote, episode, task, min(place) {_SUPPORTING} GROUP BY key, episode)
              SELECT key, name, line, step, quote, episode, seen.task, outcome FROM seen JOIN episodes ON id = episode
              JOIN places USING (episode) ORDER BY name DESC, line DESC"""
    by_episode = {(key, rest[4]): Source(*rest) for key, *rest in store.run(sql)}
    by_key = defaultdict(list)
    for (key, _), source in by_episode.items():
        by_key[key].append(source)
    return by_key


# Links and deltas.


def put_link(store: GuidelineStore, key: str, other_key: str) -> None:
    store.run("INSERT OR IGNORE INTO links VALUES (?, ?)", *sorted((key, other_key)))


def read_links(store: GuidelineStore) -> list[tuple[str, str]]:
    return store.run("SELECT one, other FROM links")


def put_delta(store: GuidelineStore, episode: str, op: str, key: str, target_key: str) -> None:
    """Record an operation on the finding `key`. An update or a merge folds it into `target_key`."""
    store.run("INSERT OR IGNORE INTO deltas VALUES (NULL, ?, ?, ?, ?)", episode, op, key, target_key)


def read_deltas(store: GuidelineStore) -> list[tuple[str, str, str]]:
    """Return (op, key, target key) for each delta, oldest first, unless its episode does not count as evidence."""
    return store.run("SELECT op, key, other FROM deltas WHERE episode NOT IN uncounted ORDER BY number")


def has_deltas_on(store: GuidelineStore, keys: Sequence[str]) -> bool:
    return bool(store.value(f"SELECT 1 FROM deltas WHERE key {LISTED}", json.dumps(keys)))


# The derived guidelines.


def put_guidelines(store: GuidelineStore, guidelines: Sequence[Guideline], replaced: Sequence[str] | None) -> None:
    """Store the guidelines in place of those with the `replaced` ids, or of all if that is None."""
    rows = {guideline.id: _encode_guideline(guideline) for guideline in guidelines}
    condition, parameters = _among("id", replaced)
    stored = dict(store.run(f"SELECT id, body FROM guidelines WHERE {condition}", *parameters))
    store.run(f"DELETE FROM guidelines WHERE id {LISTED}", json.dumps([*stored.keys() - rows.keys()]))
    for row in sorted(rows.items() - stored.items()):
        store.run("INSERT OR REPLACE INTO guidelines VALUES (?, ?)", *row)


def has_guidelines(store: GuidelineStore) -> bool:
    return bool(store.value("SELECT 1 FROM guidelines LIMIT 1"))


def stored_aliases(store: GuidelineStore, ids: Sequence[str] | None) -> set[str]:
    """Return the aliases of these guidelines, or of all if `ids` is None."""
    condition, parameters = _among("id", ids)
    sql = f"SELECT value FROM (SELECT body FROM guidelines WHERE {condition}), json_each(body, '$.aliases')"
    return set(store.column(sql, *parameters))


def derived_guidelines(store: GuidelineStore, *, with_sources: bool = True) -> list[Guideline]:
    """Read all guidelines. If their sources are not read, their counts of episodes and tasks are 0."""
    guidelines, mined = [], _mined_sources(store) if with_sources else {}
    repos = defaultdict(list)
    for episode, name in episode_repos(store) if with_sources else ():
        repos[episode].append(name)
    with store.decoding():
        for body in store.column("SELECT body FROM guidelines ORDER BY id"):
            fields: dict[str, Any] = json.loads(body)
            fields |= {name: tuple(value) for name, value in fields.items() if isinstance(value, list)}
            written = [Source(**source) for source in fields["sources"] if with_sources]
            fields["sources"] = in_order([*written, *(s for key in fields["aliases"] for s in mined.get(key, ()))])
            fields["variants"] = tuple(map(tuple, fields["variants"]))
            fields["repos"] = tuple(sorted({name for source in fields["sources"] for name in repos[source.episode]}))
            guidelines.append(Guideline(**fields))
    return guidelines


def held_keys(store: GuidelineStore) -> set[str]:
    """Return the keys of the findings that await a person's approval."""
    return set(store.column("SELECT key FROM held"))


def hold_for_approval(store: GuidelineStore, guideline: Guideline) -> None:
    store.connection.executemany("INSERT OR IGNORE INTO held VALUES (?)", zip(guideline.aliases))


def in_order(sources: Iterable[Source]) -> tuple[Source, ...]:
    """Sort the sources and drop repeats."""
    return tuple(sorted(set(sources), key=lambda source: tuple(vars(source).values())))


def _encode_finding(finding: Finding) -> str:
    return compact_json(asdict(finding))


def _decode_finding(body: str) -> Finding:
    fields = json.loads(body)
    evidence = tuple(Evidence(**entry) for entry in fields["evidence"])
    return Finding(**fields | {"evidence": evidence, "stances": tuple(map(tuple, fields["stances"]))})


def _encode_guideline(guideline: Guideline) -> str:
    fields = {name: value for name, value in vars(guideline).items() if name not in _UNSTORED_FIELDS}
    return compact_json(fields | {"sources": [*map(vars, guideline.sources)]})


def _among(column: str, values: Sequence[str] | None) -> tuple[str, list[str]]:
    """Return a condition and its parameters. If `values` is None, every row meets it."""
    return ("1", []) if values is None else (f"{column} {LISTED}", [json.dumps(values)])
