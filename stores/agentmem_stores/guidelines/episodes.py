"""The stored episodes: their steps, where they came from, how far each is processed, and which count as evidence.

A log has an origin, which is its path from the store's folder, and a name, which is what citations show. An episode's
recipe names the model and settings that last read it, and is empty if none has. An episode does not count as evidence
if its task is held out, or if it is only the beginning of a longer copy of the same run.
"""

import json
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence

from agentmem_stores.collection.reading import LISTED
from agentmem_stores.guidelines.database import OPENING, TIP, GuidelineStore, compact_json
from agentmem_stores.guidelines.records import EpisodeIdentity, Evidence, Run, Source
from agentmem_stores.hashing import content_hash
from agentmem_stores.sources.trajectories.episode import INFRASTRUCTURE, Episode, EpisodeStep

_EPISODE_COLUMNS = {
    "episodes": "id",
    "votes": "voter",
    "places": "episode",
    "deltas": "episode",
    "read_earlier": "episode",
    "repos": "episode",
}

_FORGOTTEN = "forgotten"  # the setting that lists the hashes of forgotten episodes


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
        steps, delivered = [EpisodeStep(**step) for step in fields.pop("steps")], fields.pop("delivered")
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


# Where each episode came from: the logs that hold it, and the repositories that it worked in.


def put_place(store: GuidelineStore, episode: str, origin: str, name: str, line: int) -> None:
    """Record that a log holds the episode. If the log holds it twice, the first line is kept."""
    sql = """INSERT INTO places VALUES (?, ?, ?, ?) ON CONFLICT DO UPDATE SET name = excluded.name, line = excluded.line
             WHERE (excluded.name, excluded.line) < (name, line)"""
    store.run(sql, episode, origin, name, line)


def stored_from(store: GuidelineStore, origin: str) -> list[tuple[object, ...]]:
    """Return all that reading the log at `origin` may have set, apart from its episodes' steps."""
    sql = """SELECT id, places.name, line, outcome, redaction, copy, repos.name
             FROM places JOIN episodes ON id = places.episode LEFT JOIN repos ON id = repos.episode
             WHERE origin = ? ORDER BY id, repos.name"""
    return store.run(sql, origin)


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


# How far each episode has been processed: by redaction, by the miners and by a model.


def redacted_otherwise(store: GuidelineStore, redaction_glob: str) -> list[str]:
    """Return the episodes whose recorded redaction does not match the glob pattern."""
    return store.column("SELECT id FROM episodes WHERE redaction NOT GLOB ?", redaction_glob)


def set_redaction(store: GuidelineStore, id: str, redaction: str) -> None:
    store.run("UPDATE episodes SET redaction = ? WHERE id = ?", redaction, id)


def enable_mining(store: GuidelineStore, ids: Collection[str]) -> None:
    store.run(f"UPDATE episodes SET is_mined = 1 WHERE NOT is_mined AND id {LISTED}", json.dumps([*ids]))


def minable_among(store: GuidelineStore, ids: Collection[str]) -> list[str]:
    """Return, sorted, the episodes that have mining enabled, count as evidence and had no infrastructure failure."""
    sql = f"SELECT id FROM episodes WHERE id {LISTED} AND is_mined AND outcome != ? AND id NOT IN uncounted ORDER BY id"
    return store.column(sql, json.dumps([*ids]), INFRASTRUCTURE)


def set_recipe(store: GuidelineStore, id: str, recipe: str) -> None:
    store.run("UPDATE episodes SET recipe = ? WHERE id = ?", recipe, id)


def episode_recipes(store: GuidelineStore) -> list[tuple[str, str]]:
    """Return (id, recipe) for every episode that had no infrastructure failure, sorted by id."""
    return store.run("SELECT id, recipe FROM episodes WHERE outcome != ? ORDER BY id", INFRASTRUCTURE)


def recipes_starting_with(store: GuidelineStore, prefix: str) -> set[str]:
    """`prefix` is written into the query, where SQLite turns it into an index range, so it must be a constant."""
    return set(store.column(f"SELECT recipe FROM episodes WHERE recipe GLOB '{prefix}*'"))


# Which episodes count as evidence.


def all_identities(store: GuidelineStore) -> dict[str, EpisodeIdentity]:
    return _identities(store, "1")


def identities_of(store: GuidelineStore, ids: Collection[str]) -> dict[str, EpisodeIdentity]:
    return _identities(store, f"id {LISTED}", json.dumps([*ids]))


def identities_starting_at(
    store: GuidelineStore, first_states: Sequence[str], through: str
) -> dict[str, EpisodeIdentity]:
    """Return the episodes that start at one of these states and pass `through` another, unless that is empty."""
    return _identities(store, f"{OPENING} {LISTED} AND instr(identity, ?)", json.dumps(first_states), through)


def possible_beginnings_of(store: GuidelineStore, ids: Collection[str]) -> list[str]:
    """Return the unfinished episodes that still count, and that stop at a state which one of `ids` passes through."""
    states = f"SELECT value FROM episodes AS new, json_each(new.identity, '$.states') WHERE new.id {LISTED}"
    is_open = "NOT json_extract(identity, '$.size[1]') AND id NOT IN uncounted"
    return store.column(f"SELECT id FROM episodes WHERE {TIP} IN ({states}) AND {is_open}", json.dumps([*ids]))


def put_held_out(store: GuidelineStore, task_hash: str) -> None:
    store.run("INSERT OR IGNORE INTO held_out VALUES (?)", task_hash)


def held_out_hashes(store: GuidelineStore) -> set[str]:
    return set(store.column("SELECT hash FROM held_out"))


def without_held_out(store: GuidelineStore, ids: Collection[str]) -> set[str]:
    """Return the stored episodes among `ids` whose task is not held out."""
    sql = f"""SELECT id FROM episodes WHERE id {LISTED}
              AND NOT EXISTS (SELECT 1 FROM json_each(identity, '$.names') WHERE value IN held_out)"""
    return set(store.column(sql, json.dumps([*ids])))


def mark_uncounted(store: GuidelineStore, id: str) -> None:
    store.run("INSERT OR IGNORE INTO uncounted VALUES (?)", id)


def uncounted_ids(store: GuidelineStore) -> set[str]:
    return set(store.column("SELECT episode FROM uncounted"))


def _identities(store: GuidelineStore, condition: str, *parameters: object) -> dict[str, EpisodeIdentity]:
    with store.decoding():
        rows = store.each(f"SELECT id, identity FROM episodes WHERE {condition} ORDER BY id", *parameters)
        return {id: EpisodeIdentity(**json.loads(identity)) for id, identity in rows}


class ForgottenEpisodes:
    """Hashes of the episodes that were forgotten, so that a log which is given again does not bring them back."""

    def __init__(self, store: GuidelineStore) -> None:
        self._store, self._marks = store, set(store.option(_FORGOTTEN) or ())

    def __bool__(self) -> bool:
        return bool(self._marks)

    def add(self, identities: Iterable[EpisodeIdentity]) -> None:
        """A run that was not over is also marked by its last state, which a log that has grown passes through."""
        for identity in identities:
            steps, is_over = identity.size[:2]
            self._marks |= {identity.id, identity.tip} if steps and not is_over else {identity.id}
        self._store.set(_FORGOTTEN, sorted(self._marks))

    def keeps_out(self, identity: EpisodeIdentity, *, force: bool) -> bool:
        """Whether the episode was forgotten. With `force`, it no longer counts as forgotten."""
        marks = self._marks.intersection([identity.id, *identity.states])
        if marks and force:
            self._marks -= marks
            self._store.set(_FORGOTTEN, sorted(self._marks))
        return bool(marks) and not force
