"""agentmem export"""

from pathlib import Path
from typing import Annotated

from typer import Argument

from agentmem_cli.console import Reporter, emit, emit_json
from agentmem_cli.options import Common, flag, with_groups
from agentmem_compilers.progress import Note
from agentmem_stores.errors import GateError, InputError
from agentmem_stores.sources.text import STDIN

EXAMPLE = "agentmem export rules --format markdown --out AGENTS.md --min-tasks 2\nagentmem export rules --format ace"


@with_groups
def command(
    *,
    store: Annotated[Path, Argument(help="A guideline store.")],
    format: Annotated[str, flag("--format", "json, markdown, ace or skill.")] = "json",
    out: Annotated[
        Path | None, flag("--out", "A file, or for skills a folder. Markdown replaces only its section.")
    ] = None,
    min_tasks: Annotated[int, flag("--min-tasks", "Only guidelines with this many tasks, and pinned ones.")] = 0,
    everything: Annotated[bool, flag("--all", "Also the held, rejected and removed ones.")] = False,
    check: Annotated[bool, flag("--check", "Write nothing; exit 3 if --out is stale.")] = False,
    common: Common,
) -> None:
    """Write a store's guidelines as JSON, Markdown, an ACE playbook or SKILL.md folders."""
    from agentmem_compilers.guidelines.delivery.export import export_files, export_text, exported, write_export
    from agentmem_stores.guidelines.playbook import open_playbook

    playbook, reporter = open_playbook(store), Reporter(common.quiet)
    guidelines = exported(playbook, format, min_tasks=min_tasks, everything=everything)
    for warning in [*playbook.warnings, *[f"{store} has no guideline to export"] * (not guidelines)]:
        reporter(Note(warning, warning=True))
    if format in ("markdown", "skill") and (withheld := playbook.withheld()):
        reporter(Note(f"{len(withheld):,} guideline(s) were left out as harmful or outweighed in a conflict"))
    if out is None or out == STDIN:
        if check:
            raise InputError("--check needs --out, the export to compare with")
        text = export_text(guidelines, format)
        if common.json and format != "json":
            emit_json({"text": text, "guidelines": len(guidelines)})
        else:
            emit(text, end="")
        return
    if out.resolve().parent == store.resolve() and out.name in ("store.sqlite", "review.yaml", "index"):
        raise InputError(f"--out {out} is one of the store's own files")
    files = export_files(guidelines, format, out)
    if not check:
        write_export(files)
    if common.json:
        emit_json({"path": out, "guidelines": len(guidelines), "changed": list(files)})
    if check and files:
        raise GateError(f"{next(iter(files))} is stale")
    reporter(Note(f"{out}: {len(guidelines):,} guidelines" + ", up to date" * (not files)))
