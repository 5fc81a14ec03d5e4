"""The findings that the miners made, and the topics whose sightings are the evidence for each."""

import json
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass

from agentmem_stores.collection.reading import LISTED
from agentmem_stores.guidelines.database import GuidelineStore
from agentmem_stores.guidelines.findings import decode_finding, encode_finding
from agentmem_stores.guidelines.records import Finding, Source
from agentmem_stores.guidelines.sightings import Topic, listed, topic_name, topics_named

_SUPPORTING = "FROM mined_topics JOIN sightings USING (topic)"
"""Joins each mined finding's `key` to the sightings that support it."""


@dataclass(frozen=True)
class MinedFinding:
    """A finding whose evidence is the sightings of `topics`.

    If an episode has sightings of several of these topics, the one of the earliest topic is cited.
    """

    finding: Finding
    topics: Sequence[Topic]


def put_mined(store: GuidelineStore, mined: MinedFinding) -> None:
    finding = mined.finding
    row = (finding.key, bool(finding.stances), encode_finding(finding))
    store.run("INSERT OR IGNORE INTO mined VALUES (?, ?, ?)", *row)
    for index, topic in enumerate(mined.topics):
        store.run("INSERT INTO mined_topics VALUES (?, ?, ?)", topic_name(topic), finding.key, index)


def read_mined(store: GuidelineStore, keys: Sequence[str] | None = None) -> list[Finding]:
    """Return the mined findings with these keys, or all of them, sorted by key."""
    condition, parameters = ("1", []) if keys is None else (f"key {LISTED}", [json.dumps(keys)])
    bodies = store.column(f"SELECT body FROM mined WHERE {condition} ORDER BY key", *parameters)
    with store.decoding():
        return [*map(decode_finding, bodies)]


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


def mined_sources(store: GuidelineStore) -> dict[str, list[Source]]:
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
