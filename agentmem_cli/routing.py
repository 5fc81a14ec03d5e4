"""How `route` and `migrate` show their result."""

from pathlib import Path
from typing import TYPE_CHECKING

from agentmem_cli.console import emit, emit_json
from agentmem_cli.options import Output

if TYPE_CHECKING:
    from agentmem_compilers.facts.route_result import RouteResult


def show_routed(result: "RouteResult", store: Path, output: Output) -> None:
    if output.json:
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
