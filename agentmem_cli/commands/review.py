"""agentmem review"""

from itertools import zip_longest
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument

from agentmem_cli.console import emit, emit_json
from agentmem_cli.options import Common, flag, with_groups
from agentmem_compilers.jobs.flags import valid_text
from agentmem_stores.errors import InputError

if TYPE_CHECKING:
    from agentmem_stores.guidelines.records import Guideline

EXAMPLE = 'agentmem review rules pnpm\nagentmem review rules g-5d1f0c9a72be --pin --text "Add up the payments first."'
_SOURCES_SHOWN = 3


@with_groups
def command(
    *,
    store: Annotated[Path, Argument(help="A guideline store.")],
    ids: Annotated[
        list[str] | None, Argument(metavar="[ID]...", help="Ids, or to show one, some of its words. Default: all.")
    ] = None,
    approve: Annotated[bool, flag("--approve", "Deliver them; also undoes a pin or a rejection.")] = False,
    pin: Annotated[bool, flag("--pin", "Deliver them for every task.")] = False,
    reject: Annotated[bool, flag("--reject", "Never deliver them.")] = False,
    text: Annotated[str | None, flag("--text", "Reword one.")] = None,
    trigger: Annotated[str | None, flag("--trigger", "Reword its trigger.")] = None,
    pending: Annotated[bool, flag("--pending", "Only the held or conflicting; --approve takes all held.")] = False,
    common: Common,
) -> None:
    """Show guidelines with their evidence, or add a decision to the review file."""
    from agentmem_compilers.guidelines.transcripts import excerpts_of
    from agentmem_stores.guidelines.playbook import decide, open_playbook
    from agentmem_stores.guidelines.upkeep import conflicts

    statuses = [name for name, given in {"approved": approve, "pinned": pin, "rejected": reject}.items() if given]
    edits = [valid_text(edit, "the text") for edit in (text, trigger) if edit is not None]
    if len(statuses) > 1 or not all(edit.strip() for edit in edits):
        raise InputError("give one of --approve, --pin and --reject, and no empty --text or --trigger")
    if pending and approve and not ids and not edits:
        ids = [guideline.id for guideline in open_playbook(store).held]
        pending = not ids
    elif (statuses and not ids) or (edits and len(ids or ()) != 1):
        raise InputError("name the guidelines to decide on; --text and --trigger take exactly one")
    if ids and (statuses or edits):
        decide(store, ids, next(iter(statuses), None), text, trigger)
    playbook = open_playbook(store)
    disputed = {guideline.id for pair in conflicts(playbook) for guideline in pair}
    shown = playbook.matching(ids) if ids else playbook.guidelines
    shown = [guideline for guideline in shown if not pending or guideline.status == "held" or guideline.id in disputed]
    excerpts = excerpts_of(store, shown if ids else (), _SOURCES_SHOWN)
    if common.json:
        records = [guideline.record() | ({"excerpts": excerpts[guideline.id]} if ids else {}) for guideline in shown]
        emit_json({"guidelines": records, "warnings": playbook.warnings})
    for guideline in () if common.json else shown:
        _show(guideline, guideline.id in disputed, excerpts.get(guideline.id, []))


def _show(guideline: "Guideline", is_disputed: bool, excerpts: list[str]) -> None:
    from agentmem_stores.guidelines.review import EXPLANATIONS

    counts = f"{guideline.support} episodes, {guideline.tasks} tasks"
    counts += f", helpful {guideline.helpful}, harmful {guideline.harmful}"
    lines = [
        f"{guideline.id}  {'pinned' if guideline.pinned else guideline.status}, {guideline.type}; {counts}",
        guideline.line,
    ]
    lines += (
        [f"WAITS, since {EXPLANATIONS[guideline.concern]}"] if guideline.status == "held" and guideline.concern else []
    )
    lines += [f"CONFLICTS WITH {', '.join(guideline.conflicts)}"] * is_disputed
    lines += [f"learned in {', '.join(guideline.repos)}"] * bool(guideline.repos)
    for source, excerpt in zip_longest(guideline.sources[:_SOURCES_SHOWN], excerpts):
        lines.append(f"{source.file}:{source.line}, step {source.step}: {' '.join(source.quote.split())}")
        lines += [f"    {line}" for line in (excerpt or "").splitlines()]
    emit("\n    ".join(lines) + "\n")
