"""What `route` and `migrate` share: their flags, and how their result is shown."""

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from agentmem_cli.console import emit, emit_json, printable
from agentmem_cli.options import Common, flag
from agentmem_compilers.lifecycle.settings import Routing
from agentmem_compilers.progress import Note, Progress

if TYPE_CHECKING:
    from agentmem_compilers.lifecycle.route import RouteResult

_PAIRS_SHOWN = 10


@dataclass(frozen=True)
class RoutingFlags:
    small: Annotated[str | None, flag("--small", "Model that routes the clear cases. Default: the store's.")] = None
    retain: Annotated[float, flag("--retain", "Share of a full store's accuracy to keep.")] = Routing.retain
    storage_penalty: Annotated[
        float | None, flag("--storage-penalty", "Least need worth storing. Default: by --retain.")
    ] = None
    escalation_penalty: Annotated[
        float | None, flag("--escalation-penalty", "Least gain worth the large model. Default: likewise.")
    ] = None
    min_labels: Annotated[int, flag("--min-labels", "Facts probed before a router is fitted.")] = Routing.min_labels
    audit: Annotated[float, flag("--audit", "Share of the router's facts that are probed too.")] = Routing.audit
    batch_size: Annotated[int, flag("--batch-size", "Facts at once; lower it if memory runs out.")] = Routing.batch_size

    def settings(self, common: Common) -> Routing:
        return Routing(**vars(self), seed=common.seed)


def show_routed(result: "RouteResult", store: Path, common: Common, progress: Progress) -> None:
    for earlier, later in result.unsure[:_PAIRS_SHOWN]:
        progress(Note(f"kept both {earlier} and {later}, though the later may replace the earlier"))
    if len(result.unsure) > _PAIRS_SHOWN:
        progress(
            Note(f"and {len(result.unsure) - _PAIRS_SHOWN:,} more such pairs; `agentmem inspect {store}` lists all")
        )
    replaced = result.replaced if result.added else []
    for pair in replaced[:_PAIRS_SHOWN]:
        progress(Note(printable(f"{pair['new']!r} replaced {pair['old']!r}")))
    if more := replaced[_PAIRS_SHOWN:]:
        progress(Note(f"and {len(more):,} more were replaced; --json lists all"))
    if replaced:
        progress(Note("where both hold, route the newer fact again with --keep-both"))
    if result.left_out:
        progress(Note(f"left out {result.left_out:,} system turn(s), tool call(s), result(s) or part(s) with no text"))
    for reason, count in result.dropped.items():
        progress(Note(f"dropped {count:,} of the model's fact(s): {reason}"))
    if result.audit_mistakes:
        progress(
            Note(f"audits kept {result.audit_mistakes} of {result.audited} facts that the router would have dropped")
        )
    if common.json:
        emit_json({name: value for name, value in vars(result).items() if name not in ("read", "ids")})
        return
    if result.turns:
        emit(f"{store}: {result.turns:,} turns, {result.new_turns:,} new; {result.written:,} facts written from them")
    if result.turns and not result.facts:
        return
    emit(
        f"{store}: {result.facts:,} facts: {result.non_write:,} non-write, {result.write_new:,} write-new, "
        f"{result.write_update:,} write-update; {result.escalated:,} escalated, {result.superseded:,} superseded; "
        f"{result.stored:,} stored, of {result.ledger:,} in the ledger"
    )
