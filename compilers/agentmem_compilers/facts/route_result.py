"""What a run of `route` or `migrate` reports."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from agentmem_compilers.facts.conversations.adding import StoredTurns
from agentmem_compilers.facts.conversations.writing import WrittenFacts
from agentmem_compilers.facts.settings import LIKELIHOOD
from agentmem_stores.facts.ledger import FactStore
from agentmem_stores.facts.records import NON_WRITE, WRITE_NEW, WRITE_UPDATE
from agentmem_stores.facts.reports import unsure

if TYPE_CHECKING:
    from agentmem_compilers.facts.judge import Judge


@dataclass(frozen=True, kw_only=True)
class RouteResult:
    """What a run of `route` or `migrate` did.

    The fields from `facts` to `unsure` describe all the facts given, even those that an earlier run routed, and `added`
    counts the new ones. `stored` and `ledger` are the sizes of the searchable layer and of the whole ledger. `router`
    has the penalties and their held-out figures, if a router was used.

    `ids` are the ids of the facts given. `replaced` has the `old` and `new` texts and ids wherever one of them
    superseded a fact. `ended` counts the facts that have left their files, and `forgotten` the facts and turns that
    were left out because they had been erased.

    Of the `turns` given, `new_turns` were added. `left_out` counts messages that no speaker said, such as system
    prompts. A model wrote `written` facts, and `dropped` counts its rejected proposals by reason. If it failed,
    `problem` says why, and `unread` counts the turns that it did not get to.
    """

    facts: int
    non_write: int
    write_new: int
    write_update: int
    escalated: int
    probed: int
    audited: int
    audit_mistakes: int
    superseded: int
    unsure: list[list[str]]
    added: int
    stored: int
    ledger: int
    router: dict[str, float] | None = None
    seconds: dict[str, float] = field(default_factory=dict)
    skipped: list[str] = field(default_factory=list)
    read: list[Path] = field(default_factory=list)
    replaced: list[dict[str, str]] = field(default_factory=list)
    ids: list[str] = field(default_factory=list)
    ended: int = 0
    forgotten: int = 0
    turns: int = 0
    new_turns: int = 0
    left_out: int = 0
    written: int = 0
    dropped: dict[str, int] = field(default_factory=dict)
    unread: int = 0
    problem: str | None = None


def result_of(store: FactStore, keys: set[int], judge: Judge | None) -> RouteResult:
    with store.reading():
        rows = store.routing_decisions(keys)
        labels, deciders = (Counter(row[column] for row in rows) for column in (0, 1))
        router: dict[str, Any] | None = None
        if judge and judge.router:
            router = {name: float(value) for name, value in vars(judge.router.policy).items() if name != "gate"}
        small, large = (model and model[0].fingerprint for model in map(store.model, ("small", "model")))
        return RouteResult(
            facts=len(rows),
            non_write=labels[NON_WRITE],
            write_new=labels[WRITE_NEW],
            write_update=labels[WRITE_UPDATE],
            escalated=deciders["large"] if small not in (None, large) or store.router == LIKELIHOOD else 0,
            probed=deciders["probe"],
            audited=deciders["audit"],
            audit_mistakes=sum(row[2] for row in rows),
            superseded=len(store.entries_superseded_by(keys)),
            unsure=unsure(store, keys),
            added=0,
            stored=store.count(),
            ledger=store.size,
            router=router,
            seconds=judge.seconds if judge else {},
        )


def with_details(
    result: RouteResult, store: FactStore, keys: set[int], kept: StoredTurns, written: WrittenFacts
) -> RouteResult:
    given, ended = store.entries_of(keys), store.entries_superseded_by(keys)
    pairs = ((old, given[old.successor or 0]) for old in ended)
    return replace(
        result,
        replaced=[{"old": a.fact.text, "old_id": a.id, "new": b.fact.text, "new_id": b.id} for a, b in pairs],
        ids=[entry.id for entry in given.values()],
        turns=len(kept.keys),
        new_turns=len(kept.new),
        left_out=kept.left_out,
        written=written.facts,
        dropped=dict(written.dropped),
        unread=written.unread,
        problem=written.problem,
    )
