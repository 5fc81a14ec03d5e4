"""Copying one store's evidence and votes into another. The order in which stores are copied does not matter."""

from collections.abc import Callable

from agentmem_stores.guidelines.concerns import put_verdicts, read_verdicts
from agentmem_stores.guidelines.database import GuidelineStore
from agentmem_stores.guidelines.grouping import put_delta
from agentmem_stores.guidelines.places import episode_repos, put_place, put_repo
from agentmem_stores.sources.trajectories.episode import UNKNOWN

_COLUMNS = "id, task, outcome, is_mined, recipe, redaction, copy, instructions, identity, body"
_TABLE_WIDTHS = {"instructions": 2, "findings": 3, "links": 2, "votes": 4, "held": 1, "held_out": 1}


def copy_evidence(shard: GuidelineStore, target: GuidelineStore, relocate: Callable[[str], str]) -> None:
    """`relocate` turns a log's path from the shard's folder into its path from the target's folder."""
    for table, width in _TABLE_WIDTHS.items():
        for row in shard.each(f"SELECT * FROM {table}"):
            target.run(f"INSERT OR IGNORE INTO {table} VALUES ({', '.join('?' * width)})", *row)
    for row in shard.each("SELECT episode, op, key, other FROM deltas ORDER BY number"):
        put_delta(target, *row)
    for row in shard.each("SELECT * FROM episodes"):
        stored = next(iter(target.run("SELECT * FROM episodes WHERE id = ?", row[0])), None)
        if stored is None:
            target.run("INSERT INTO episodes VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?)", *row)
        elif (merged := _merged_episode(stored, row)) != stored:
            target.run(f"UPDATE episodes SET ({_COLUMNS}) = (?, ?, ?, ?, ?, ?, ?, ?, ?, ?) WHERE id = ?1", *merged)
    for episode, origin, name, line in shard.each("SELECT * FROM places"):
        put_place(target, episode, relocate(origin), name, line)
    for episode, name in episode_repos(shard):
        put_repo(target, episode, name)
    verdicts = read_verdicts(target)
    found = {key: has_name or verdicts.get(key, False) for key, has_name in read_verdicts(shard).items()}
    put_verdicts(target, verdicts | found)


def _merged_episode(*rows: tuple[str, ...]) -> tuple[str, ...]:
    """Keep the copy with the lowest rank, and take the outcome, mining flag and recipe from whichever row has them."""
    id, task, _, _, _, *rest = min(rows, key=lambda row: row[6])
    outcome = min((row[2] for row in rows), key=lambda outcome: (outcome == UNKNOWN, outcome))
    return id, task, outcome, max(row[3] for row in rows), max(row[4] for row in rows), *rest
