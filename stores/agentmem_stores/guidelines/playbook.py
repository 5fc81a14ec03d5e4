"""A store's current guidelines, with the votes and the review file applied, and the means to vote and to decide."""

import uuid
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import reduce
from pathlib import Path

from agentmem_stores.collection.writing import write_lock
from agentmem_stores.errors import InputError
from agentmem_stores.guidelines.database import GuidelineStore
from agentmem_stores.guidelines.findings import derived_guidelines, held_keys
from agentmem_stores.guidelines.records import ACTIVE, HELD, REJECTED, REVIEW, STRATEGY, Guideline, one_line
from agentmem_stores.guidelines.review import (
    UNCONFIRMED,
    Decision,
    append_decisions,
    concern_about,
    read_decisions,
    read_unconfirmed,
    read_verdicts,
    review_path,
)
from agentmem_stores.guidelines.wording import is_near_duplicate
from agentmem_stores.hashing import content_hash

UNHELPFUL = "unhelpful"
"""The setting that lists the guidelines which a calibration held back."""


@dataclass(frozen=True)
class Playbook:
    """`guidelines` has the guidelines of every status, best first. `warnings` name decisions that match none."""

    path: Path
    guidelines: list[Guideline]
    warnings: list[str] = field(default_factory=list)

    @property
    def active(self) -> list[Guideline]:
        return [guideline for guideline in self.guidelines if guideline.status == ACTIVE]

    @property
    def held(self) -> list[Guideline]:
        return [guideline for guideline in self.guidelines if guideline.status == HELD]

    def withheld(self) -> dict[str, str]:
        """Return, by id, why each active guideline that no agent gets is withheld.

        Of two that conflict, an unpinned guideline is delivered only if it outweighs the other.
        """
        reasons = {guideline.id: "harmful" for guideline in self.active if guideline.is_harmful}
        strengths = {
            guideline.id: (guideline.pinned, guideline.weight)
            for guideline in self.active
            if guideline.id not in reasons
        }
        for guideline in self.active:
            rivals = (strengths[id] for id in guideline.conflicts if id in strengths)
            if not guideline.pinned and any(rival >= (False, guideline.weight) for rival in rivals):
                reasons.setdefault(guideline.id, "conflict")
        return reasons

    def usable(self) -> list[Guideline]:
        withheld = self.withheld()
        return [guideline for guideline in self.active if guideline.id not in withheld]

    def named(self, ids: Sequence[str]) -> list[Guideline]:
        """Look guidelines up by id, by the id of anything merged into them, or by their id in an imported playbook."""
        known = {
            name.lower(): guideline
            for guideline in self.guidelines
            for name in (guideline.playbook_id, *guideline.aliases)
            if name
        }
        if absent := [id for id in ids if id.lower() not in known]:
            raise InputError(f"{self.path} has no guideline {', '.join(map(repr, absent[:10]))}; nothing was changed")
        return list({guideline.id: guideline for guideline in (known[id.lower()] for id in ids)}.values())

    def matching(self, queries: Sequence[str]) -> list[Guideline]:
        """Look guidelines up by an id as `named` does, by some of their words, or by a line copied from an export."""
        names = {name.lower() for guideline in self.guidelines for name in (guideline.playbook_id, *guideline.aliases)}
        found: list[Guideline] = []
        for query in queries:
            words = "" if query.lower() in names else " ".join(query.casefold().split()).removeprefix("- ")
            worded = [guideline for guideline in self.guidelines if words and words in guideline.line.casefold()]
            found += worded or self.named([query])
        return list({guideline.id: guideline for guideline in found}.values())


def open_playbook(path: Path) -> Playbook:
    with GuidelineStore(path) as store:
        return read_playbook(store)


def read_playbook(store: GuidelineStore, *, with_sources: bool = True) -> Playbook:
    """Without sources it is quicker, and each guideline has its right status, but not its true weight."""
    with store.transaction():
        held, unhelpful = held_keys(store), set(store.option(UNHELPFUL) or ())
        votes = {
            key: rest for key, *rest in store.run("SELECT key, sum(helpful), sum(harmful) FROM votes GROUP BY key")
        }
        guidelines = {guideline.id: guideline for guideline in derived_guidelines(store, with_sources=with_sources)}
        decisions, review_file, verdicts = read_decisions(store), review_path(store), read_verdicts(store)
        unconfirmed = read_unconfirmed(store)
    owners = {alias: guideline.id for guideline in guidelines.values() for alias in guideline.aliases}
    by_guideline: defaultdict[str, list[Decision]] = defaultdict(list)
    for decision in decisions:
        by_guideline[owners.get(decision.id, decision.id)].append(decision)
    decided = {id: reduce(Decision.then, history) for id, history in by_guideline.items()}
    rejected = [decision.was for decision in decided.values() if decision.status == "rejected" and decision.was]
    warnings = []
    for id, decision in decided.items():
        if id not in guidelines and decision.text:
            guidelines[id] = Guideline(id, decision.text, "", STRATEGY, REVIEW, aliases=(id,))
        elif id not in guidelines and not (decision.status == "rejected" and decision.was):
            warnings.append(f"{review_file} names {id}, which no log supports; give it a `text` to keep it anyway")
    current = []
    for id, guideline in guidelines.items():
        # A rejection outlives its id: the same advice from other logs is still rejected.
        if id not in decided and any(is_near_duplicate(guideline.line, text) for text in rejected):
            guideline = replace(guideline, status=REJECTED)
        elif guideline.status == ACTIVE and (
            held.issuperset(guideline.aliases) or unhelpful.intersection(guideline.aliases)
        ):
            guideline = replace(guideline, status=HELD)
        helpful, harmful = (sum(votes.get(alias, (0, 0))[side] for alias in guideline.aliases) for side in (0, 1))
        guideline = replace(guideline, helpful=helpful, harmful=harmful) if helpful or harmful else guideline
        guideline = _screened(guideline, decided.get(id), verdicts, is_unconfirmed=id in unconfirmed)
        current.append(_decided(guideline, decided.get(id)))
    return Playbook(store.folder, sorted(current, key=lambda guideline: guideline.rank), warnings)


def _screened(
    guideline: Guideline, decision: Decision | None, verdicts: Mapping[str, bool], *, is_unconfirmed: bool
) -> Guideline:
    """Hold a guideline that may be private or has too little evidence, unless a person wrote or accepted its words."""
    if decision and decision.text:
        return guideline
    concern = concern_about(guideline, verdicts)
    if not (decision and decision.status in ("approved", "pinned")):
        is_active = guideline.status == ACTIVE
        concern = concern or (UNCONFIRMED if is_unconfirmed and is_active else "")
        return replace(guideline, status=HELD if concern and is_active else guideline.status, concern=concern)
    # An approval is of the words that the person saw, and later logs may have put another wording in the lead.
    if concern and decision.was and decision.was != _decided(guideline, decision).line:
        return replace(guideline, text=decision.was, trigger="")
    return guideline


def _decided(guideline: Guideline, decision: Decision | None) -> Guideline:
    if decision is None:
        return guideline
    statuses = {None: guideline.status, "rejected": REJECTED, "held": HELD}
    is_new_trigger = decision.trigger is not None and decision.trigger != guideline.trigger
    return replace(
        guideline,
        text=decision.text or guideline.text,
        trigger=decision.trigger or guideline.trigger,
        type=decision.type or guideline.type,
        origin=REVIEW if is_new_trigger else guideline.origin,
        status=statuses.get(decision.status, ACTIVE),
        pinned=decision.status == "pinned",
    )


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
