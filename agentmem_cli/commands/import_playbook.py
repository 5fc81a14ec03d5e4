"""agentmem import-playbook"""

from pathlib import Path
from typing import Annotated

from typer import Argument

from agentmem_cli.console import Reporter, emit, emit_json
from agentmem_cli.guideline_options import Hold, waiting
from agentmem_cli.options import Common, flag, with_groups
from agentmem_compilers.progress import Note, report_skipped

EXAMPLE = "agentmem import-playbook playbook.txt --out rules"


@with_groups
def command(
    *,
    playbook: Annotated[Path, Argument(help="An ACE playbook, or -.")],
    out: Annotated[Path, flag("--out", "The guideline store to create or add to.")],
    hold: Hold = False,
    no_model: Annotated[bool, flag("--no-model", "Download nothing to find names, and so hold new bullets.")] = False,
    common: Common,
) -> None:
    """Add an ACE playbook's bullets, with their counters, to a guideline store."""
    from agentmem_compilers.guidelines.delivery.deliverer import waiting_notes
    from agentmem_compilers.guidelines.editing import import_playbook
    from agentmem_compilers.models.runtime import Runtime
    from agentmem_stores.sources.playbooks import read_bullets

    reporter = Reporter(common.quiet)
    bullets = read_bullets(playbook, encoding=common.encoding, skip_bad=common.skip_bad)
    report_skipped(bullets, reporter)
    with reporter, Runtime(common.models, reporter) as runtime:
        result = import_playbook(bullets.items, out, None if no_model else runtime, hold=hold)
    for note in waiting_notes(result.held, out):
        reporter(note)
    if result.redacted:
        reporter(Note(f"secrets or identifiers were redacted from {result.redacted:,} bullet(s)", warning=True))
    if common.json:
        emit_json(vars(result) | {"skipped": bullets.skipped})
    else:
        emit(
            f"{out}: {result.guidelines:,} guidelines; {result.added:,} added, {result.known:,} known already"
            + waiting(result.held)
        )
