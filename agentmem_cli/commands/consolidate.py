"""agentmem consolidate"""

from pathlib import Path
from typing import Annotated

from typer import Argument

from agentmem_cli.console import Reporter, emit, emit_json
from agentmem_cli.inputs import read_input
from agentmem_cli.make import make_target
from agentmem_cli.options import Build, Common, flag, with_groups
from agentmem_cli.staleness import answer_check
from agentmem_compilers.lifecycle.settings import ConsolidateSettings as Defaults
from agentmem_compilers.progress import Note
from agentmem_stores.sources.questions import QUESTION

EXAMPLE = "agentmem consolidate facts --general prompts.txt"


@with_groups
def command(
    *,
    store: Annotated[Path, Argument(help="A fact store.")],
    general: Annotated[Path | None, flag("--general", "Prompts that a round must not harm. Default: our own.")] = None,
    max_harm: Annotated[float, flag("--max-harm", "Exit 3 past this KL on them, in nats a token.")] = Defaults.max_harm,
    epochs: Annotated[int, flag("--epochs", "Passes over the facts.")] = Defaults.epochs,
    min_steps: Annotated[int, flag("--min-steps", "A few facts get more passes, up to this.")] = Defaults.min_steps,
    learning_rate: Annotated[float, flag("--learning-rate", "Peak rate.")] = Defaults.learning_rate,
    rank: Annotated[int, flag("--rank", "Of a new adapter; later rounds keep it.")] = Defaults.rank,
    batch_size: Annotated[
        int, flag("--batch-size", "Examples a step; lower it if memory runs out.")
    ] = Defaults.batch_size,
    build: Build,
    common: Common,
) -> None:
    """Train the stored facts into a LoRA adapter, and evict those that it learns."""
    from agentmem_compilers.lifecycle.consolidate import consolidate, is_due
    from agentmem_stores.collection.database import DATABASE

    with Reporter(common.quiet) as reporter, make_target(build, store, common.config) as read:
        settings = Defaults(
            store=store,
            general=[own.text for own in read_input(general, QUESTION, common, reporter).items] if general else (),
            max_harm=max_harm,
            epochs=epochs,
            min_steps=min_steps,
            learning_rate=learning_rate,
            rank=rank,
            batch_size=batch_size,
            force=build.force,
            seed=common.seed,
            models=common.models(),
        )
        if build.check:
            reason = is_due(store) and "it has facts to train in, or its adapter holds a forgotten one"
            answer_check(store, reason, {"stale": bool(reason)}, common, reporter)
            return
        result = consolidate(settings, reporter)
        read += filter(None, (store / DATABASE, general))
        if result.unprobed:
            reporter(Note(f"{result.unprobed:,} fact(s) cannot be probed, so they stay searchable and untrained"))
    if common.json:
        emit_json(vars(result))
    else:
        emit(
            f"{store}: version {result.version}: {result.trained:,} trained, {result.evicted:,} evicted, "
            f"{result.restored:,} restored; {result.stored:,} stored, of {result.ledger:,} in the ledger"
        )
