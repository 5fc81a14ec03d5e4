"""agentmem review"""

import sys
from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import zip_longest
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from agentmem_cli.console import emit, emit_json
from agentmem_cli.options import Common
from agentmem_compilers.jobs.flags import Flag, valid_text
from agentmem_stores.errors import InputError

if TYPE_CHECKING:
    from agentmem_stores.guidelines.records import Guideline

EXAMPLE = 'agentmem review rules pnpm\nagentmem review rules g-5d1f0c9a72be --pin --text "Add up the payments first."'
_SOURCES_SHOWN = 3
_KEYS = ("a", "e", "r", "s", "q")


@dataclass(frozen=True, kw_only=True)
class Review(Common):
    store: Annotated[Path, Flag("A guideline store.", is_argument=True)]
    ids: Annotated[
        list[str] | None, Flag("Ids, or to show one, some of its words. Default: all.", "[ID]...", is_argument=True)
    ] = None
    approve: Annotated[bool, Flag("Deliver them; also undoes a pin or a rejection.")] = False
    pin: Annotated[bool, Flag("Deliver them for every task.")] = False
    reject: Annotated[bool, Flag("Never deliver them.")] = False
    text: Annotated[str | None, Flag("Reword one.")] = None
    trigger: Annotated[str | None, Flag("Reword its trigger.")] = None
    pending: Annotated[
        bool, Flag("Only the held or conflicting; --approve takes all held. On a terminal, decide each by a key.")
    ] = False


def command(*, job: Review) -> None:
    from agentmem_compilers.guidelines.transcripts import excerpts_of
    from agentmem_stores.guidelines.playbook import decide, open_playbook
    from agentmem_stores.guidelines.upkeep import conflicts

    ids, only_pending = job.ids, job.pending
    flags = {"approved": job.approve, "pinned": job.pin, "rejected": job.reject}
    statuses = [status for status, is_given in flags.items() if is_given]
    edits = [valid_text(edit, "the text") for edit in (job.text, job.trigger) if edit is not None]
    if len(statuses) > 1 or not all(edit.strip() for edit in edits):
        raise InputError("give one of --approve, --pin and --reject, and no empty --text or --trigger")
    if job.pending and job.approve and not ids and not edits:
        ids = [guideline.id for guideline in open_playbook(job.store).held]
        only_pending = not ids  # those just approved are shown, though they no longer wait
    elif (statuses and not ids) or (edits and len(ids or ()) != 1):
        raise InputError("name the guidelines to decide on; --text and --trigger take exactly one")
    if ids and (statuses or edits):
        decide(job.store, ids, next(iter(statuses), None), job.text, job.trigger)

    playbook = open_playbook(job.store)
    disputed = {guideline.id for pair in conflicts(playbook) for guideline in pair}
    shown = playbook.matching(ids) if ids else playbook.guidelines
    if only_pending:
        shown = [guideline for guideline in shown if guideline.status == "held" or guideline.id in disputed]
    is_terminal = sys.stdin.isatty() and sys.stdout.isatty()
    is_interactive = is_terminal and only_pending and not (job.json or statuses or edits)
    excerpts = excerpts_of(job.store, shown if ids or is_interactive else (), _SOURCES_SHOWN)
    if is_interactive:
        with suppress(EOFError):
            _decide_by_keys(job.store, shown, disputed, excerpts)
        return
    if job.json:
        records = [guideline.record() | ({"excerpts": excerpts[guideline.id]} if ids else {}) for guideline in shown]
        emit_json({"guidelines": records, "warnings": playbook.warnings})
        return
    for guideline in shown:
        _show(guideline, guideline.id in disputed, excerpts.get(guideline.id, []))


def _decide_by_keys(
    store: Path, guidelines: Sequence["Guideline"], disputed: Collection[str], excerpts: dict[str, list[str]]
) -> None:
    """Each decision is saved at once, so leaving early loses none."""
    from agentmem_stores.guidelines.playbook import decide

    for number, guideline in enumerate(guidelines, 1):
        _show(guideline, guideline.id in disputed, excerpts[guideline.id])
        emit(f"{number} of {len(guidelines)}: [a]ccept, [e]dit, [r]eject, [s]kip or [q]uit? ", end="")
        while (key := typer.getchar().lower()) not in _KEYS:
            pass
        emit(key)
        if key == "q":
            return
        if key == "e" and (text := valid_text(input("New words, or none to skip it: "), "the text").strip()):
            decide(store, [guideline.id], "approved", text)
        elif key in ("a", "r"):
            decide(store, [guideline.id], "approved" if key == "a" else "rejected")


def _show(guideline: "Guideline", is_disputed: bool, excerpts: list[str]) -> None:
    from agentmem_stores.guidelines.review import EXPLANATIONS

    counts = f"{guideline.support} episodes, {guideline.tasks} tasks"
    counts += f", helpful {guideline.helpful}, harmful {guideline.harmful}"
    lines = [
        f"{guideline.id}  {'pinned' if guideline.pinned else guideline.status}, {guideline.type}; {counts}",
        guideline.line,
    ]
    if guideline.status == "held" and guideline.concern:
        lines.append(f"WAITS, since {EXPLANATIONS[guideline.concern]}")
    if is_disputed:
        lines.append(f"CONFLICTS WITH {', '.join(guideline.conflicts)}")
    if guideline.repos:
        lines.append(f"learned in {', '.join(guideline.repos)}")
    for source, excerpt in zip_longest(guideline.sources[:_SOURCES_SHOWN], excerpts):
        lines.append(f"{source.file}:{source.line}, step {source.step}: {' '.join(source.quote.split())}")
        lines += [f"    {line}" for line in (excerpt or "").splitlines()]
    emit("\n    ".join(lines) + "\n")
