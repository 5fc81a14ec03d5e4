"""How every build answers --check."""

from collections.abc import Mapping
from pathlib import Path

from agentmem_cli.console import Reporter, emit_json
from agentmem_cli.options import Common
from agentmem_compilers.progress import Note
from agentmem_stores.staleness import StaleError


def answer_check(out: Path, reason: object, fields: Mapping[str, object], common: Common, reporter: Reporter) -> None:
    """`reason` says why `out` is stale, and is false if it is not. `fields` are the command's own JSON keys."""
    if common.json:
        emit_json({**fields, "up_to_date": not reason})
    if reason:
        raise reason if isinstance(reason, StaleError) else StaleError(out, reason)
    reporter(Note(f"{out} is up to date"))
