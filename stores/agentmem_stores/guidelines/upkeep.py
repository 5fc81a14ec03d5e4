"""Work on whole guideline stores: describing and verifying one, comparing two, and copying one into another."""

from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Any

from agentmem_stores.collection.database import DATABASE, damaged
from agentmem_stores.guidelines import KIND
from agentmem_stores.guidelines.database import GuidelineStore
from agentmem_stores.guidelines.episodes import episode_ids, episode_repos, put_place, put_repo, read_run
from agentmem_stores.guidelines.findings import put_delta, read_findings
from agentmem_stores.guidelines.playbook import Playbook, read_playbook
from agentmem_stores.guidelines.records import ACTIVE, HELD, REJECTED, REMOVED, Guideline
from agentmem_stores.guidelines.review import put_verdicts, read_verdicts
from agentmem_stores.hashing import content_hash
from agentmem_stores.sources.trajectories.episode import UNKNOWN

_COMPARED = ("text", "trigger", "type", "status", "pinned", "support", "tasks", "helpful", "harmful", "conflicts")

_COLUMNS = "id, task, outcome, is_mined, recipe, redaction, copy, instructions, identity, body"
_TABLE_WIDTHS = {"instructions": 2, "findings": 3, "links": 2, "votes": 4, "held": 1, "held_out": 1}


def describe_store(path: Path) -> dict[str, Any]:
    with GuidelineStore(path) as store, store.transaction():
        playbook = read_playbook(store)
        statuses = Counter(guideline.status for guideline in playbook.guidelines)
        return {
            "path": str(path),
            "kind": KIND,
            "format": store.setting("format", int),
            "episodes": store.value("SELECT count(*) FROM episodes"),
            "tasks": store.value("SELECT count(DISTINCT task) FROM episodes"),
            "outcomes": dict(store.run("SELECT outcome, count(*) FROM episodes GROUP BY 1")),
            "guidelines": statuses[ACTIVE],
            **{status: statuses[status] for status in (HELD, REJECTED, REMOVED)},
            "conflicts": len(conflicts(playbook)),
            "extractor": store.option("extractor"),
            "delivery": store.option("delivery"),
            "bytes": (path / DATABASE).stat().st_size,
            "inputs_hash": content_hash(store.run("SELECT id, outcome, is_mined, recipe FROM episodes ORDER BY id")),
            "content_hash": content_hash([guideline.record() for guideline in playbook.guidelines]),
        }


def episode_places(path: Path) -> list[tuple[str, str]]:
    """Return an (episode id, FILE:LINE) pair for every log that holds each episode."""
    with GuidelineStore(path) as store:
        return store.run("SELECT episode, name || ':' || line FROM places ORDER BY name, line")


def check_store(path: Path) -> list[str]:
    """Read every record and return the warnings. Raises ArtifactError if a record is damaged."""
    with GuidelineStore(path) as store, store.transaction():
        if (verdict := store.value("PRAGMA integrity_check(1)")) != "ok":
            raise damaged(path, " ".join(verdict.split()))
        ids = {read_run(store, id).id for id in episode_ids(store)}
        playbook = read_playbook(store)
        cited = {evidence.episode for _, finding in read_findings(store) for evidence in finding.evidence}
        sources = {source.episode for guideline in playbook.guidelines for source in guideline.sources}
        if (cited | sources) - ids:
            raise damaged(path, "a guideline cites an episode that is not there")
        return playbook.warnings


def conflicts(playbook: Playbook) -> list[tuple[Guideline, Guideline]]:
    """Return the conflicting pairs that no rejection or removal has settled, with the better guideline first."""
    unsettled = {guideline.id: guideline for guideline in playbook.guidelines if guideline.status in (ACTIVE, HELD)}
    pairs = (
        (guideline, unsettled[id]) for guideline in unsettled.values() for id in guideline.conflicts if id in unsettled
    )
    return [(guideline, rival) for guideline, rival in pairs if guideline.rank < rival.rank]


def difference(old: Playbook, new: Playbook) -> dict[str, list[dict[str, Any]]]:
    """Return the `added`, `removed` and `changed` guidelines. One that was merged into another counts as changed."""
    owners = {alias: guideline for guideline in new.guidelines for alias in guideline.aliases}
    removed, changed, matched = [], [], set()
    for before in old.guidelines:
        if (after := next((owners[alias] for alias in (before.id, *before.aliases) if alias in owners), None)) is None:
            removed.append(_brief(before))
            continue
        matched.add(after.id)
        pairs = {name: [getattr(guideline, name) for guideline in (before, after)] for name in ("id", *_COMPARED)}
        if changes := {name: pair for name, pair in pairs.items() if pair[0] != pair[1]}:
            changed.append(_brief(after) | {"changes": changes})
    return {
        "added": [_brief(guideline) for guideline in new.guidelines if guideline.id not in matched],
        "removed": removed,
        "changed": changed,
    }


def _brief(guideline: Guideline) -> dict[str, Any]:
    return {name: getattr(guideline, name) for name in ("id", "text", "trigger", "status", "support", "tasks")}


def copy_evidence(shard: GuidelineStore, target: GuidelineStore, relocate: Callable[[str], str]) -> None:
    """Copy a store's evidence and votes into another. The order in which stores are copied does not matter.

    `relocate` turns a log's path from the shard's folder into its path from the target's folder.
    """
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
