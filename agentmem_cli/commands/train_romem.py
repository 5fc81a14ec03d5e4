"""agentmem train-romem"""

from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument

from agentmem_cli.console import Reporter, emit, emit_json, emit_table
from agentmem_cli.make import make_target
from agentmem_cli.options import Build, Common, flag, with_groups
from agentmem_cli.pooling import Pooling
from agentmem_cli.staleness import answer_check
from agentmem_compilers.progress import Note, tell_left_out
from agentmem_compilers.romem.settings import PoolSettings, Recipe, RomemSettings
from agentmem_stores.sources.kinds import TASK
from agentmem_stores.staleness import stale_reason

if TYPE_CHECKING:
    from agentmem_compilers.romem.build import RomemResult
from agentmem_stores.sources.records import sample_records, unscoped

EXAMPLE = "agentmem train-romem tasks.jsonl --pool pool.yaml --out operators.safetensors --max-minutes 120"


@with_groups
def command(
    *,
    tasks: Annotated[Path, Argument(help="Task records, or HotpotQA, 2WikiMultihopQA or MuSiQue.")],
    out: Annotated[Path, flag("--out", "The operators' file.")],
    rounds: Annotated[int, flag("--rounds", "Rounds of exploring and training.")] = RomemSettings.rounds,
    episodes: Annotated[int, flag("--episodes", "Tasks a round.")] = Recipe.episodes,
    rollouts: Annotated[int, flag("--rollouts", "Layouts tried on each, after round 1.")] = Recipe.rollouts,
    strength: Annotated[float, flag("--strength", "Of the curriculum; 0 draws models uniformly.")] = Recipe.strength,
    held_out: Annotated[int, flag("--held-out-tasks", "Most tasks that pick the best round.")] = Recipe.held_out,
    epochs: Annotated[int, flag("--epochs", "Passes over the lessons, each round.")] = Recipe.epochs,
    learning_rate: Annotated[float, flag("--learning-rate", "Peak rate of the adapters.")] = Recipe.learning_rate,
    batch_size: Annotated[int, flag("--batch-size", "Calls to a model at once.")] = PoolSettings.batch_size,
    max_minutes: Annotated[float | None, flag("--max-minutes", "Stop at the best round so far.")] = None,
    dry_run: Annotated[bool, flag("--dry-run", "Only read the inputs and estimate the calls.")] = False,
    pooling: Pooling,
    build: Build,
    common: Common,
) -> None:
    """Train the operators that carry notes from any model to any other."""
    from agentmem_compilers.romem.build import current_result, estimated_calls, train_romem

    with (
        Reporter(common.quiet) as reporter,
        make_target(replace(build, check=build.check or dry_run), out, common.config) as read,
    ):
        settings = RomemSettings(
            out=out,
            rounds=rounds,
            recipe=Recipe(episodes, rollouts, strength, held_out, epochs, learning_rate, common.seed),
            pool=pooling.settings(batch_size),
            models=common.models(),
            max_minutes=max_minutes,
            force=build.force,
        )
        pool, kind = pooling.members(common, reporter), unscoped(TASK, "a file of operators")
        records = sample_records(tasks, kind, settings.most_tasks, encoding=common.encoding, skip_bad=common.skip_bad)
        tell_left_out(records, reporter)
        read += [path for path in (tasks, pooling.pool) if path and path.is_file()]
        if dry_run:
            calls = estimated_calls(records.items, pool, settings)
            estimate = {"tasks": len(records.items), "estimated_calls": calls, "skipped": records.skipped}
            if common.json:
                emit_json(estimate)
            else:
                emit(f"{len(records.items):,} tasks: up to about {calls:,} calls")
            return
        inputs = records.items, pool, settings
        if build.check:
            current = current_result(*inputs)
            fields = vars(current) | {"skipped": records.skipped} if current else {}
            answer_check(out, not current and stale_reason(out), fields, common, reporter)
            return
        result = train_romem(*inputs, reporter)
        if result.status == "stopped":
            reporter(Note(f"stopped after {len(result.rounds)} of {rounds} rounds; run this again to go on", True))
        if not result.best_round:
            reporter(Note("no round beat raw concatenation, so these operators pass the raw steps through", True))
        if common.json:
            emit_json(vars(result) | {"skipped": records.skipped})
        else:
            _show(result)


def _show(result: "RomemResult") -> None:
    emit(f"{result.path}: {result.status}, with round {result.best_round} of {len(result.rounds)}")
    emit_table(
        ("reader", f"gain in F1 on {result.held_out} tasks"), [(id, f"{own:+.3f}") for id, own in result.gain.items()]
    )
