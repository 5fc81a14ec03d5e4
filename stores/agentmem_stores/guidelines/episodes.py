"""Reading and writing the stored episodes, and the system prompts that they share."""

import json
from collections import defaultdict
from collections.abc import Collection

from agentmem_stores.collection.reading import LISTED
from agentmem_stores.guidelines.database import GuidelineStore, compact_json
from agentmem_stores.guidelines.records import EpisodeIdentity, Run
from agentmem_stores.hashing import content_hash
from agentmem_stores.sources.trajectories.episode import Episode, Step

_EPISODE_COLUMNS = {
    "episodes": "id",
    "votes": "voter",
    "places": "episode",
    "deltas": "episode",
    "read_earlier": "episode",
    "repos": "episode",
}


def encode_run(run: Run) -> str:
    """Return the JSON for the `body` column. It leaves out the fields that have a column or a table of their own."""
    episode = run.episode
    steps = [{name: v for name, v in vars(step).items() if v or (name, v) == ("result", "")} for step in episode.steps]
    fields = {"format": episode.format, "task": episode.task, "status": episode.status, "steps": steps}
    return compact_json(fields | {"delivered": run.delivered})


def read_run(store: GuidelineStore, id: str) -> Run:
    sql = "SELECT task, outcome, text, body FROM episodes JOIN instructions ON hash = instructions WHERE id = ?"
    with store.decoding():
        ((task, outcome, instructions, body),) = store.run(sql, id)
        fields = json.loads(body)
        steps, delivered = [Step(**step) for step in fields.pop("steps")], fields.pop("delivered")
        return Run(id, task, Episode(**fields, steps=steps, outcome=outcome, instructions=instructions), delivered)


def read_task_text(store: GuidelineStore, id: str) -> str:
    """Return the text of an episode's task, without loading its steps."""
    text: str = store.value("SELECT json_extract(body, '$.task') FROM episodes WHERE id = ?", id)
    return text


def stored_copy(store: GuidelineStore, id: str) -> tuple[str, str, str] | None:
    """Return an episode's outcome, redaction and copy rank, or None if the store lacks it.

    Several logs may hold a copy of one episode. The store keeps the copy with the lowest rank.
    """
    return next(iter(store.run("SELECT outcome, redaction, copy FROM episodes WHERE id = ?", id)), None)


def insert_episode(store: GuidelineStore, run: Run, identity: EpisodeIdentity, redaction: str, copy_rank: str) -> None:
    row = (run.id, run.task, run.episode.outcome, redaction, copy_rank, _put_instructions(store, run))
    sql = "INSERT INTO episodes VALUES (?, ?, ?, 0, '', ?, ?, ?, ?, ?)"
    store.run(sql, *row, json.dumps(vars(identity)), encode_run(run))


def set_outcome(store: GuidelineStore, id: str, outcome: str) -> None:
    """Change an episode's outcome, and clear its recipe so that a model reads it again."""
    store.run("UPDATE episodes SET outcome = ?, recipe = '' WHERE id = ?", outcome, id)


def replace_copy(store: GuidelineStore, run: Run, copy_rank: str) -> None:
    """Keep another log's copy of a stored episode. Its recipe stays, so no model reads it again."""
    sql = "UPDATE episodes SET copy = ?, instructions = ?, body = ? WHERE id = ?"
    store.run(sql, copy_rank, _put_instructions(store, run), encode_run(run), run.id)


def replace_content(store: GuidelineStore, run: Run) -> None:
    """Change the text of a stored episode, and clear its recipe so that a model reads it again."""
    sql = "UPDATE episodes SET recipe = '', instructions = ?, body = ? WHERE id = ?"
    store.run(sql, _put_instructions(store, run), encode_run(run), run.id)


def delete_episodes(store: GuidelineStore, ids: Collection[str]) -> None:
    """Delete the episodes with their votes, places, deltas and repositories. Their findings stay."""
    for table, column in _EPISODE_COLUMNS.items():
        store.run(f"DELETE FROM {table} WHERE {column} {LISTED}", json.dumps(sorted(ids)))


def delete_unused_instructions(store: GuidelineStore) -> None:
    store.run("DELETE FROM instructions WHERE hash NOT IN (SELECT instructions FROM episodes)")


def episode_ids(store: GuidelineStore) -> list[str]:
    return store.column("SELECT id FROM episodes")


def has_episode(store: GuidelineStore, id: str) -> bool:
    return bool(store.value("SELECT 1 FROM episodes WHERE id = ?", id))


def last_episode_row(store: GuidelineStore) -> int:
    """Return the row number of the newest episode, or 0, to pass to `episodes_after` later."""
    return int(store.value("SELECT max(rowid) FROM episodes") or 0)


def episodes_after(store: GuidelineStore, row: int) -> list[str]:
    return store.column("SELECT id FROM episodes WHERE rowid > ?", row)


def episodes_of_task(store: GuidelineStore, task: str) -> list[str]:
    return store.column("SELECT id FROM episodes WHERE task = ?", task)


def group_by_task(store: GuidelineStore, ids: Collection[str]) -> dict[str, list[str]]:
    by_task = defaultdict(list)
    for task, id in store.run(f"SELECT task, id FROM episodes WHERE id {LISTED}", json.dumps([*ids])):
        by_task[task].append(id)
    return by_task


def task_has_outcome(store: GuidelineStore, task: str, outcome: str) -> bool:
    return bool(store.value("SELECT 1 FROM episodes WHERE task = ? AND outcome = ? LIMIT 1", task, outcome))


def outcomes_of(store: GuidelineStore, ids: Collection[str]) -> list[str]:
    """Return the outcomes of these episodes, in no particular order."""
    return store.column(f"SELECT outcome FROM episodes WHERE id {LISTED}", json.dumps([*ids]))


def tasks_and_outcomes(store: GuidelineStore) -> list[tuple[str, str, str]]:
    """Return (id, task, outcome) for every episode, sorted by id."""
    return store.run("SELECT id, task, outcome FROM episodes ORDER BY id")


def _put_instructions(store: GuidelineStore, run: Run) -> str:
    """Store the run's system prompt unless another episode has the same one, and return its hash."""
    text = run.episode.instructions
    store.run("INSERT OR IGNORE INTO instructions VALUES (?, ?)", hash := content_hash(text), text)
    return hash
