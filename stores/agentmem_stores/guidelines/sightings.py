"""What miners see in single runs, and the counts over all runs from which they word a lesson."""

import json
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass

from agentmem_stores.collection.reading import LISTED
from agentmem_stores.guidelines.database import GuidelineStore
from agentmem_stores.guidelines.records import Evidence

Topic = tuple[str, ...]
"""What makes two sightings the same thing. It starts with its miner's name."""


@dataclass(frozen=True)
class Sighting:
    """A topic has one at most in each episode. `traits` are (kind, value), and may repeat."""

    topic: Topic
    evidence: Evidence
    traits: Sequence[tuple[str, str]] = ()


def topic_name(topic: Topic) -> str:
    return json.dumps(topic)


def topics_named(names: Iterable[str]) -> set[Topic]:
    return {tuple(json.loads(name)) for name in names}


def listed(topics: Iterable[Topic]) -> str:
    """The parameter of a `LISTED` test."""
    return json.dumps([*map(topic_name, topics)])


class Sightings:
    """A store's sightings. Every count is taken from them when it is asked for."""

    def __init__(self, store: GuidelineStore) -> None:
        self._store = store

    def add(self, task: str, sighting: Sighting) -> None:
        name, (episode, step, quote) = topic_name(sighting.topic), vars(sighting.evidence).values()
        self._store.run("INSERT INTO sightings VALUES (?, ?, ?, ?, ?)", name, task, episode, step, quote)
        for kind, value in sighting.traits:
            self._store.run("INSERT INTO traits VALUES (?, ?, ?, ?)", name, kind, value, episode)

    def remove(self, episodes: Collection[str]) -> set[Topic]:
        """Returns the topics that lost a sighting."""
        ids = json.dumps([*episodes])
        self._store.run(f"DELETE FROM traits WHERE episode {LISTED}", ids)
        return topics_named(self._store.column(f"DELETE FROM sightings WHERE episode {LISTED} RETURNING topic", ids))

    def has(self, task: str, miner: str) -> bool:
        sql = "SELECT 1 FROM sightings WHERE task = ? AND json_extract(topic, '$[0]') = ? LIMIT 1"
        return bool(self._store.value(sql, task, miner))

    def episodes(self, *topics: Topic) -> int:
        counted = "*" if len(topics) == 1 else "DISTINCT episode"
        return int(self._store.value(f"SELECT count({counted}) FROM sightings WHERE topic {LISTED}", listed(topics)))

    def tasks(self, *topics: Topic, limit: int = -1) -> int:
        sql = f"SELECT count(*) FROM (SELECT DISTINCT task FROM sightings WHERE topic {LISTED} LIMIT ?)"
        return int(self._store.value(sql, listed(topics), limit))

    def count(self, topic: Topic, kind: str) -> int:
        return int(self._store.value(f"SELECT count(*) {_TRAITS}", topic_name(topic), kind))

    def share(self, topic: Topic, kind: str, value: str) -> float:
        """Of the topic's episodes, those that have this trait."""
        sql = f"SELECT count(DISTINCT episode) {_TRAITS} AND value = ?3"
        return int(self._store.value(sql, topic_name(topic), kind, value)) / max(1, self.episodes(topic))

    def under(self, *start: str) -> set[Topic]:
        """The topics that start so, and go on."""
        prefix = topic_name(start).removesuffix("]")
        sql = "SELECT DISTINCT topic FROM sightings WHERE topic > ? AND topic < ?"
        return topics_named(self._store.column(sql, f"{prefix},", f"{prefix}-"))

    def mean(self, topic: Topic, kind: str) -> float:
        return round(float(self._store.value(f"SELECT avg(value) {_TRAITS}", topic_name(topic), kind)), 3)

    def values(self, topic: Topic, kind: str, limit: int) -> list[str]:
        """The first ones in order, each once."""
        return self._store.column(f"SELECT DISTINCT value {_TRAITS} ORDER BY 1 LIMIT ?", topic_name(topic), kind, limit)

    def commonest(self, topic: Topic, kind: str, *, over: float = 0, limit: int = -1) -> list[str]:
        """The values that came `over` so many times, the commonest first."""
        sql = f"SELECT value {_TRAITS} GROUP BY value HAVING count(*) > ? ORDER BY count(*) DESC, value LIMIT ?"
        return self._store.column(sql, topic_name(topic), kind, over, limit)

    def sharing(self, topic: Topic, kind: str) -> set[Topic]:
        """The other topics that have one of this one's values."""
        sql = f"""SELECT DISTINCT topic FROM traits INDEXED BY traits_by_value
                  WHERE topic != ?1 AND kind = ?2 AND value IN (SELECT value {_TRAITS})"""
        return topics_named(self._store.column(sql, topic_name(topic), kind))


_TRAITS = "FROM traits WHERE topic = ?1 AND kind = ?2"
