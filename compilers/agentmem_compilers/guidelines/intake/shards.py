"""Merging another store into a draft, as CI does with its shards. The order of merging does not matter."""

from pathlib import Path

from agentmem_compilers.guidelines.intake.episodes import origin_of, put_place
from agentmem_compilers.progress import Note, Progress, silent
from agentmem_stores.errors import InputError
from agentmem_stores.guidelines.database import Draft, GuidelineStore
from agentmem_stores.guidelines.review import review_path
from agentmem_stores.guidelines.rows import episode_repos, put_repo
from agentmem_stores.sources.trajectories.episode import UNKNOWN

_COLUMNS = "id, task, outcome, is_mined, recipe, redaction, copy, instructions, identity, body"


def merge_store(draft: Draft, path: Path, progress: Progress = silent) -> set[str]:
    """Take its evidence and votes, but not its review or calibration. Returns the ids of its episodes."""
    if path.resolve() == draft.folder.resolve():
        raise InputError(f"{path} is the output, so it cannot be an input too")
    with GuidelineStore(path) as shard, shard.transaction():
        if (review := review_path(shard)).exists() and review.resolve() != review_path(draft).resolve():
            progress(Note(f"the decisions in {review} are not merged; copy them to {review_path(draft)}", warning=True))
        for table, width in {
            "instructions": 2,
            "findings": 3,
            "links": 2,
            "votes": 4,
            "held": 1,
            "held_out": 1,
        }.items():
            for row in shard.each(f"SELECT * FROM {table}"):
                draft.run(f"INSERT OR IGNORE INTO {table} VALUES ({', '.join('?' * width)})", *row)
        for row in shard.each("SELECT episode, op, key, other FROM deltas ORDER BY number"):
            draft.run("INSERT OR IGNORE INTO deltas VALUES (NULL, ?, ?, ?, ?)", *row)
        for row in shard.each("SELECT * FROM episodes"):
            ours = next(iter(draft.run("SELECT * FROM episodes WHERE id = ?", row[0])), None)
            if ours is None:
                draft.run("INSERT INTO episodes VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?)", *row)
            elif (merged := _merged(ours, row)) != ours:
                draft.run(f"UPDATE episodes SET ({_COLUMNS}) = (?, ?, ?, ?, ?, ?, ?, ?, ?, ?) WHERE id = ?1", *merged)
        for id, origin, name, line in shard.each("SELECT * FROM places"):
            put_place(draft, id, origin if origin == "stdin" else origin_of(path / origin, draft.folder), name, line)
        for id, name in episode_repos(shard):
            put_repo(draft, id, name)
        return set(shard.column("SELECT id FROM episodes"))


def _merged(*rows: tuple[str, ...]) -> tuple[str, ...]:
    """The first copy by name, with whatever either store knows of its outcome and has done with it."""
    id, task, _, _, _, *rest = min(rows, key=lambda row: row[6])
    outcome = min((row[2] for row in rows), key=lambda own: (own == UNKNOWN, own))
    return id, task, outcome, max(row[3] for row in rows), max(row[4] for row in rows), *rest
