"""Where each episode came from: the logs that hold it, and the repositories that it worked in.

A log has an origin, which is its path from the store's folder, and a name, which is what citations show.
"""

import json
from collections.abc import Collection

from agentmem_stores.collection.reading import LISTED
from agentmem_stores.guidelines.database import GuidelineStore
from agentmem_stores.guidelines.records import Evidence, Source


def put_place(store: GuidelineStore, episode: str, origin: str, name: str, line: int) -> None:
    """Record that a log holds the episode. If the log holds it twice, the first line is kept."""
    sql = """INSERT INTO places VALUES (?, ?, ?, ?) ON CONFLICT DO UPDATE SET name = excluded.name, line = excluded.line
             WHERE (excluded.name, excluded.line) < (name, line)"""
    store.run(sql, episode, origin, name, line)


def first_place(store: GuidelineStore, episode: str) -> str:
    """Return the episode's FILE:LINE in the first log, by name, that holds it."""
    return str(store.value("SELECT name || ':' || line FROM places WHERE episode = ? ORDER BY name, line", episode))


def source_of(store: GuidelineStore, evidence: Evidence) -> Source:
    """Add the log, line, task and outcome of its episode to a piece of evidence."""
    sql = """SELECT name, line, task, outcome FROM episodes JOIN places ON episode = id WHERE id = ?
             ORDER BY name, line LIMIT 1"""
    ((name, line, task, outcome),) = store.run(sql, evidence.episode)
    return Source(name, line, evidence.step, evidence.quote, evidence.episode, task, outcome)


def places_with_step_kind(store: GuidelineStore, episodes: Collection[str], kind: str) -> list[tuple[str, str]]:
    """Return (id, FILE:LINE) for each of these episodes that has a step of this kind, sorted by place."""
    sql = f"""SELECT id, min(name || ':' || line) FROM episodes JOIN places ON episode = id
              WHERE id {LISTED} AND instr(body, ?) GROUP BY id ORDER BY 2"""
    return store.run(sql, json.dumps([*episodes]), f'"kind":"{kind}"')


def episodes_by_id_or_origin(store: GuidelineStore, id: str, origin: str) -> set[str]:
    """Return the episode with this id, and the episodes of the log or the folder of logs at `origin`."""
    sql = (
        "SELECT episode FROM places WHERE episode = ?1 OR origin = ?2 OR substr(origin, 1, length(?2) + 1) = ?2 || '/'"
    )
    return set(store.column(sql, id, origin))


def origins_of_log_name(store: GuidelineStore, name: str) -> list[str]:
    return store.column("SELECT DISTINCT origin FROM places WHERE name = ?", name)


def episodes_of_log_name(store: GuidelineStore, name: str) -> set[str]:
    return set(store.column("SELECT episode FROM places WHERE name = ?", name))


def put_repo(store: GuidelineStore, episode: str, name: str) -> None:
    store.run("INSERT OR IGNORE INTO repos VALUES (?, ?)", episode, name)


def episode_repos(store: GuidelineStore) -> list[tuple[str, str]]:
    """Return all (episode, repository) pairs. Store formats before 3 recorded no repositories."""
    return store.run("SELECT episode, name FROM repos") if store.setting("format", int) >= 3 else []


def repo_names(store: GuidelineStore) -> list[str]:
    return store.column("SELECT DISTINCT name FROM repos")


def delete_repo(store: GuidelineStore, name: str) -> None:
    store.run("DELETE FROM repos WHERE name = ?", name)
