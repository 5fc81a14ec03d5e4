"""What a run of `route` or `migrate` reports."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from agentmem_compilers.facts.routing.options import LIKELIHOOD
from agentmem_compilers.progress import Note
from agentmem_stores.facts.ledger import FactStore
from agentmem_stores.facts.records import NON_WRITE, WRITE_NEW, WRITE_UPDATE
from agentmem_stores.facts.reports import unsure

_PAIRS_SHOWN = 10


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

    def record(self) -> dict[str, object]:
        return {name: value for name, value in vars(self).items() if name not in ("read", "ids")}

    def summary(self, store: Path) -> Iterator[str]:
        if self.turns:
            yield f"{store}: {self.turns:,} turns, {self.new_turns:,} new; {self.written:,} facts written from them"
        if self.facts or not self.turns:
            yield (
                f"{store}: {self.facts:,} facts: {self.non_write:,} non-write, {self.write_new:,} write-new, "
                f"{self.write_update:,} write-update; {self.escalated:,} escalated, {self.superseded:,} superseded; "
                f"{self.stored:,} stored, of {self.ledger:,} in the ledger"
            )

    def notes(self, store: Path) -> Iterator[Note]:
        """Yield what the user may want to look into."""
        for earlier, later in self.unsure[:_PAIRS_SHOWN]:
            yield Note(f"kept both {earlier} and {later}, though the later may replace the earlier")
        if more_unsure := self.unsure[_PAIRS_SHOWN:]:
            yield Note(f"and {len(more_unsure):,} more such pairs; `agentmem inspect {store}` lists all")
        if self.replaced and self.added:
            for pair in self.replaced[:_PAIRS_SHOWN]:
                yield Note(f"{pair['new']!r} replaced {pair['old']!r}")
            if more := self.replaced[_PAIRS_SHOWN:]:
                yield Note(f"and {len(more):,} more were replaced; --json lists all")
            yield Note("where both hold, route the newer fact again with --keep-both")
        if self.ended:
            yield Note(f"ended {self.ended:,} fact(s) that have left their files; `history` still shows them")
        if self.forgotten:
            yield Note(f"left out {self.forgotten:,} fact(s) or turn(s) that were forgotten")
        if self.left_out:
            yield Note(f"left out {self.left_out:,} system turn(s), tool call(s), result(s) or part(s) with no text")
        for reason, count in self.dropped.items():
            yield Note(f"dropped {count:,} of the model's fact(s): {reason}")
        if self.audit_mistakes:
            yield Note(f"audits kept {self.audit_mistakes} of {self.audited} facts that the router would have dropped")


def result_of(
    store: FactStore, keys: set[int], router: dict[str, float] | None, seconds: dict[str, float]
) -> RouteResult:
    """Count how these facts were routed, whichever run did it."""
    with store.reading():
        rows = store.routing_decisions(keys)
        labels, deciders = Counter(label for label, _, _ in rows), Counter(by for _, by, _ in rows)
        small, large = (model and model[0].fingerprint for model in map(store.model, ("small", "model")))
        has_two_stages = small not in (None, large) or store.router == LIKELIHOOD
        return RouteResult(
            facts=len(rows),
            non_write=labels[NON_WRITE],
            write_new=labels[WRITE_NEW],
            write_update=labels[WRITE_UPDATE],
            escalated=deciders["large"] if has_two_stages else 0,
            probed=deciders["probe"],
            audited=deciders["audit"],
            audit_mistakes=sum(is_mistaken for _, _, is_mistaken in rows),
            superseded=len(store.entries_superseded_by(keys)),
            unsure=unsure(store, keys),
            added=0,
            stored=store.count(),
            ledger=store.size,
            router=router,
            seconds=seconds,
        )
