"""Feedback on guidelines from people and their agents: votes, and entries in the review file."""

import uuid
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from agentmem_stores.collection.writing import write_lock
from agentmem_stores.guidelines.database import GuidelineStore
from agentmem_stores.guidelines.playbook import read_playbook
from agentmem_stores.guidelines.records import Guideline, one_line
from agentmem_stores.guidelines.review import Decision, append_decisions
from agentmem_stores.hashing import content_hash


def give_feedback(path: Path, ids: Sequence[str], *, helpful: bool, run: str | None = None) -> list[Guideline]:
    """Count one vote for each guideline. A named `run` votes once per guideline, so a repeated job counts once."""
    voter = content_hash("run", run) if run else uuid.uuid4().hex
    with GuidelineStore(path) as store, write_lock(path), store.transaction(write=True):
        for guideline in read_playbook(store).named(ids):
            vote(store, guideline, voter, int(helpful), int(not helpful))
        return read_playbook(store).named(ids)


def vote(store: GuidelineStore, guideline: Guideline, voter: str, helpful: int, harmful: int) -> None:
    for alias in guideline.aliases:
        store.run("DELETE FROM votes WHERE key = ? AND voter = ?", alias, voter)
    store.run("INSERT INTO votes VALUES (?, ?, ?, ?)", guideline.id, voter, helpful, harmful)


def add_votes(store: GuidelineStore, id: str, voter: str, helpful: int, harmful: int) -> None:
    """Count these votes unless the voter has voted on this id already. Unlike `vote`, it replaces nothing."""
    store.run("INSERT OR IGNORE INTO votes VALUES (?, ?, ?, ?)", id, voter, helpful, harmful)


def decide(
    path: Path, ids: Sequence[str], status: str | None = None, text: str | None = None, trigger: str | None = None
) -> list[Guideline]:
    """Append a decision on each guideline to the review file, and return the guidelines with it applied."""
    decision = Decision("", status, one_line(text or "") or None, one_line(trigger or "") or None)
    with GuidelineStore(path) as store, write_lock(path):
        named = read_playbook(store).named(ids)
        append_decisions(store, [replace(decision, id=guideline.id, was=guideline.line) for guideline in named])
        return read_playbook(store).named(ids)
