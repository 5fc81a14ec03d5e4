"""agentmem evolve"""

from pathlib import Path
from typing import Annotated

from typer import Argument

from agentmem_cli.console import Reporter, emit, emit_json
from agentmem_cli.guideline_options import GeneratorOptions, Hold, waiting
from agentmem_cli.options import Common, flag, with_groups
from agentmem_compilers.guidelines.settings import CallOptions, DeliveryOptions
from agentmem_compilers.jobs.make import MakeOptions, make_target
from agentmem_stores.errors import PartialError
from agentmem_stores.sources.questions import QUESTION
from agentmem_stores.sources.records import unscoped

EXAMPLE = (
    'agentmem evolve tasks.jsonl --out rules\nagentmem evolve tasks.jsonl --out rules --generator "python agent.py"'
)
USUAL = ("--out", "--generator", "--epochs", "--model")


@with_groups
def command(
    *,
    tasks: Annotated[Path, Argument(help="Question records.")],
    out: Annotated[Path, flag("--out", "The guideline store to create or add to.")],
    epochs: Annotated[int, flag("--epochs", "Attempts at each task, counting those of earlier runs.")] = 1,
    stamp: Annotated[Path | None, flag("--stamp", "File for Make, written only on success.")] = None,
    depfile: Annotated[Path | None, flag("--depfile", "Make rule that lists every file read.")] = None,
    hold: Hold = False,
    redact: Annotated[list[str] | None, flag("--redact", "Also redact what this matches; repeatable.", "REGEX")] = None,
    generating: GeneratorOptions,
    delivering: DeliveryOptions,
    calling: CallOptions,
    common: Common,
) -> None:
    """Improve guidelines by attempting tasks: generate, reflect, curate."""
    from agentmem_compilers.guidelines.attempting.evolve import EvolveSettings, evolve

    with (
        Reporter(common.quiet) as reporter,
        make_target(MakeOptions(stamp=stamp, depfile=depfile), out, common.config) as read,
    ):
        settings = EvolveSettings(
            source=tasks,
            out=out,
            epochs=epochs,
            hold=hold,
            redact=redact or (),
            generator=generating.settings(common.seed),
            delivery=delivering.delivery(),
            calls=calling.call_settings(common.seed),
            models=common.models,
        )
        records = common.read(tasks, unscoped(QUESTION, "a guideline store"), reporter)
        result = evolve(records.items, settings, reporter)
        read += filter(Path.is_file, [tasks])
        if common.json:
            emit_json(vars(result) | {"skipped": records.skipped})
        else:
            changes = ", ".join(f"{count} {name}" for name, count in sorted(result.applied.items())) or "no changes"
            attempts = f"{result.attempts:,} attempts ({result.successes:,} passed; {result.done:,} more done earlier)"
            emit(f"{out}: {result.guidelines:,} guidelines after {attempts}; {changes}{waiting(result.held)}")
        if result.unfinished:
            raise PartialError(
                f"{len(result.unfinished):,} attempt(s) are left for the next run; {result.unfinished[0]}"
            )
