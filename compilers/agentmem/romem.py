"""`agentmem.train_romem`"""

import time
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from agentmem.building import Build
from agentmem_compilers.jobs.build import BuildContext, Staleness
from agentmem_compilers.jobs.flags import Flag, PathLike, as_paths
from agentmem_compilers.jobs.keywords import taking
from agentmem_compilers.progress import Note, report_skipped
from agentmem_compilers.romem.settings import PoolOptions, PoolSettings, Recipe, RomemSettings
from agentmem_stores.staleness import stale_reason

if TYPE_CHECKING:
    from agentmem_stores.sources.kinds import PoolModel, Task
    from agentmem_stores.sources.records import Records


@dataclass(frozen=True, kw_only=True)
class TrainedOperators:
    """`status` is trained, unchanged, stopped by `max_minutes`, or estimated by a dry run."""

    path: Path
    status: str
    gain: dict[str, float] = field(default_factory=dict)
    best_round: int = 0
    rounds: list[dict[str, Any]] = field(default_factory=list)
    held_out: int = 0
    model_calls: int = 0
    skipped: list[str]
    tasks: int
    estimated_calls: int = 0


@dataclass(frozen=True, kw_only=True)
class TrainRomem(PoolOptions, Build[TrainedOperators]):
    tasks: Annotated[PathLike, Flag("Task records, or HotpotQA, 2WikiMultihopQA or MuSiQue.", is_argument=True)] = (
        field(kw_only=False)
    )
    out: Annotated[PathLike, Flag("The operators' file.")]
    variant: Annotated[
        str | None, Flag("layouts or lora. Default: lora with --model, else the file's, or layouts.")
    ] = None
    rounds: Annotated[int, Flag("Rounds of exploring and training.")] = RomemSettings.rounds
    episodes: Annotated[int, Flag("Tasks a round.")] = Recipe.episodes
    rollouts: Annotated[int, Flag("Layouts tried on each, after round 1.")] = Recipe.rollouts
    strength: Annotated[float, Flag("Of the curriculum; 0 draws models uniformly.")] = Recipe.strength
    held_out_tasks: Annotated[int, Flag("Most tasks that pick the best round.")] = Recipe.held_out
    epochs: Annotated[int, Flag("Passes over the training examples, each round.")] = Recipe.epochs
    learning_rate: Annotated[float, Flag("Peak rate of the adapters.")] = Recipe.learning_rate
    batch_size: Annotated[int, Flag("Calls to a model at once.")] = PoolSettings.batch_size
    max_minutes: Annotated[float | None, Flag("Size the rounds to end within this time.")] = None
    dry_run: Annotated[bool, Flag("Only read the inputs and estimate the calls.")] = False

    @property
    def target(self) -> Path:
        return Path(self.out)

    def _staleness(self, context: BuildContext) -> Staleness:
        from agentmem_compilers.romem.build import current_result

        tasks, pool, settings = self._inputs(context)
        current = current_result(tasks.items, pool, settings)
        record = vars(current) | {"skipped": tasks.skipped} if current else {}
        return Staleness(not current and stale_reason(self.target), record)

    def _build(self, context: BuildContext) -> TrainedOperators:
        from agentmem_compilers.romem.build import estimated_calls
        from agentmem_compilers.romem.build import train_romem as train_operators

        tasks, pool, settings = self._inputs(context)
        counts: dict[str, Any] = {"skipped": tasks.skipped, "tasks": len(tasks.items)}
        if self.dry_run:
            calls = estimated_calls(tasks.items, pool, settings)
            return TrainedOperators(path=self.target, status="estimated", estimated_calls=calls, **counts)
        result, warn = train_operators(tasks.items, pool, settings, context.progress), context.progress
        if result.status == "stopped":
            warn(Note(f"stopped after {len(result.rounds)} of {self.rounds} rounds; run this again to go on", True))
        if not result.best_round:
            warn(Note("no round beat raw concatenation, so these operators pass the raw steps through", True))
        return TrainedOperators(**vars(result), **counts)

    def _inputs(self, context: BuildContext) -> "tuple[Records[Task], list[PoolModel], RomemSettings]":
        from agentmem_stores.sources.kinds import TASK
        from agentmem_stores.sources.records import sample_records, unscoped

        recipe = Recipe(
            self.episodes, self.rollouts, self.strength, self.held_out_tasks, self.epochs, self.learning_rate, self.seed
        )
        settings = RomemSettings(
            out=self.target,
            rounds=self.rounds,
            recipe=recipe,
            pool=self.pool_settings(self.batch_size),
            models=self.models,
            max_minutes=self.max_minutes,
            force=self.force,
            variant=self.variant,
            started=time.monotonic(),
        )
        pool, kind = self.pool_models(self, context.progress), unscoped(TASK, "a file of operators")
        path = Path(self.tasks)
        tasks = sample_records(path, kind, settings.most_tasks, encoding=self.encoding, skip_bad=self.skip_bad)
        report_skipped(tasks, context.progress)
        context.read.extend(filter(Path.is_file, [path, *as_paths(self.pool)]))
        return tasks, pool, settings


@taking(TrainRomem)
def train_romem(build: TrainRomem) -> TrainedOperators:
    """Train the operators that carry notes from any model to any other.

    Returns:
        The `path` and `status`, the `rounds` and the `best_round`, and each reader's `gain` in F1 on held-out tasks.

    Example:
        operators = agentmem.train_romem("tasks.jsonl", pool="pool.yaml", out="operators.safetensors", rounds=1)
        print(operators.gain)
    """
    return build.make(build.reporter)
