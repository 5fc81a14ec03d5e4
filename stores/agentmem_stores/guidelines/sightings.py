"""What the miners saw in single episodes, the counts from which they make findings, and what they have yet to read."""

import json
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass

from agentmem_stores.collection.reading import LISTED
from agentmem_stores.guidelines.database import EVERY_EPISODE, WRITTEN, GuidelineStore
from agentmem_stores.guidelines.records import Evidence

Topic = tuple[str, ...]
"""The key that groups sightings of the same pattern. Its first part is the name of the miner."""

_TRAITS = "FROM traits WHERE topic = ?1 AND kind = ?2"


@dataclass(frozen=True)
class Sighting:
    """One episode's occurrence of a topic. An episode has at most one sighting of each topic.

    `traits` are (kind, value) details that are counted across episodes. A trait may repeat.
    """

    topic: Topic
    evidence: Evidence
    traits: Sequence[tuple[str, str]] = ()


def topic_name(topic: Topic) -> str:
    return json.dumps(topic)


def topics_named(names: Iterable[str]) -> set[Topic]:
    return {tuple(json.loads(name)) for name in names}


def listed(topics: Iterable[Topic]) -> str:
    """Encode topics as the parameter of a `LISTED` condition."""
    return json.dumps([*map(topic_name, topics)])


class Sightings:
    """A store's sightings. No totals are stored: each count is a query."""

    def __init__(self, store: GuidelineStore) -> None:
        self._store = store

    def add(self, task: str, sighting: Sighting) -> None:
        name, (episode, step, quote) = topic_name(sighting.topic), vars(sighting.evidence).values()
        self._store.run("INSERT INTO sightings VALUES (?, ?, ?, ?, ?)", name, task, episode, step, quote)
        for kind, value in sighting.traits:
            self._store.run("INSERT INTO traits VALUES (?, ?, ?, ?)", name, kind, value, episode)

    def remove(self, episodes: Collection[str]) -> set[Topic]:
        """Delete these episodes' sightings, and return the topics that lost one."""
        ids = json.dumps([*episodes])
        self._store.run(f"DELETE FROM traits WHERE episode {LISTED}", ids)
        return topics_named(self._store.column(f"DELETE FROM sightings WHERE episode {LISTED} RETURNING topic", ids))

    def task_has_any(self, task: str, miner: str) -> bool:
        sql = "SELECT 1 FROM sightings WHERE task = ? AND json_extract(topic, '$[0]') = ? LIMIT 1"
        return bool(self._store.value(sql, task, miner))

    def count_episodes(self, *topics: Topic) -> int:
        counted = "*" if len(topics) == 1 else "DISTINCT episode"
        return int(self._store.value(f"SELECT count({counted}) FROM sightings WHERE topic {LISTED}", listed(topics)))

    def count_tasks(self, *topics: Topic, limit: int = -1) -> int:
        sql = f"SELECT count(*) FROM (SELECT DISTINCT task FROM sightings WHERE topic {LISTED} LIMIT ?)"
        return int(self._store.value(sql, listed(topics), limit))

    def count_traits(self, topic: Topic, kind: str) -> int:
        return int(self._store.value(f"SELECT count(*) {_TRAITS}", topic_name(topic), kind))

    def share(self, topic: Topic, kind: str, value: str) -> float:
        """Return the fraction of the topic's episodes that have this trait."""
        sql = f"SELECT count(DISTINCT episode) {_TRAITS} AND value = ?3"
        return int(self._store.value(sql, topic_name(topic), kind, value)) / max(1, self.count_episodes(topic))

    def under(self, *start: str) -> set[Topic]:
        """Return the longer topics that begin with these parts."""
        prefix = topic_name(start).removesuffix("]")
        sql = "SELECT DISTINCT topic FROM sightings WHERE topic > ? AND topic < ?"
        return topics_named(self._store.column(sql, f"{prefix},", f"{prefix}-"))

    def mean(self, topic: Topic, kind: str) -> float:
        return round(float(self._store.value(f"SELECT avg(value) {_TRAITS}", topic_name(topic), kind)), 3)

    def values(self, topic: Topic, kind: str, limit: int) -> list[str]:
        """Return the first `limit` distinct values of a kind of trait, in sorted order."""
        return self._store.column(f"SELECT DISTINCT value {_TRAITS} ORDER BY 1 LIMIT ?", topic_name(topic), kind, limit)

    def commonest(self, topic: Topic, kind: str, *, over: float = 0, limit: int = -1) -> list[str]:
        """Return the values of a kind of trait that occur more than `over` times, the commonest first."""
        sql = f"SELECT value {_TRAITS} GROUP BY value HAVING count(*) > ? ORDER BY count(*) DESC, value LIMIT ?"
        return self._store.column(sql, topic_name(topic), kind, over, limit)

    def sharing(self, topic: Topic, kind: str) -> set[Topic]:
        """Return the other topics that share a value of this kind of trait with this topic."""
        sql = f"""SELECT DISTINCT topic FROM traits INDEXED BY traits_by_value
                  WHERE topic != ?1 AND kind = ?2 AND value IN (SELECT value {_TRAITS})"""
        return topics_named(self._store.column(sql, topic_name(topic), kind))


def changed_episodes(store: GuidelineStore) -> set[str] | None:
    """Return the episodes that must be mined again, or None if all must. The store's triggers list them."""
    changed = set(store.column("SELECT episode FROM changed")) - {WRITTEN}
    return None if EVERY_EPISODE in changed else changed


def request_regrouping(store: GuidelineStore) -> None:
    store.run("INSERT INTO changed VALUES (?)", WRITTEN)


def needs_regrouping(store: GuidelineStore) -> bool:
    """Return whether all findings must be grouped into guidelines again, and not only the newly mined ones."""
    return bool(store.value("SELECT 1 FROM changed WHERE episode = ?", WRITTEN))


def clear_changes(store: GuidelineStore) -> None:
    store.run("DELETE FROM changed")
