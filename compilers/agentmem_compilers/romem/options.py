"""The options of `train-romem` and of a pool of models, and the result of training."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any

from agentmem_compilers.jobs.build import BuildOptions
from agentmem_compilers.jobs.flags import Flag, PathLike
from agentmem_compilers.jobs.options import CommonOptions
from agentmem_stores.errors import InputError

LAYOUT_TABLE = "layouts"
LORA = "lora"
SHORTLIST = 10
"""The most entries of a bank that a reader gets."""
SELECTOR_SAMPLES = 4
"""Sets of notes that the selector tries on each episode, besides its best."""
_ESTIMATE = ("tasks", "estimated_calls")


@dataclass(frozen=True, kw_only=True)
class PoolOptions(CommonOptions):
    pool: Annotated[PathLike | None, Flag("The models that write and read, in YAML.")] = None
    pool_memory: Annotated[float, Flag("GiB for local models' weights.", within=(0, 1_000_000))] = 8.0
    answer_tokens: Annotated[int, Flag("Longest answer; a step gets twice that.", within=(1, 100_000))] = 24
    distractors: Annotated[int, Flag("Other paragraphs added to each step's observation.", within=(0, 100))] = 0
    max_calls: Annotated[
        int | None, Flag("Stop after this many calls to the pool; the next run goes on.", within=(0, 10**12))
    ] = None
    batch_size: Annotated[int, Flag("Calls to a model at once.", within=(1, 4096))] = 16

    @property
    def pool_folder(self) -> Path:
        """The pool's file names local models relative to this."""
        return Path(self.pool).parent if self.pool else Path()


@dataclass(frozen=True, kw_only=True)
class TrainedOperators:
    """`status` is trained, unchanged, stopped by `max_minutes`, or estimated by a dry run.

    `gain` is each reader's, in F1, on the `held_out` tasks.
    """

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

    def record(self) -> dict[str, object]:
        if self.status == "estimated":
            return {name: getattr(self, name) for name in (*_ESTIMATE, "skipped")}
        return {name: value for name, value in vars(self).items() if name not in _ESTIMATE}


@dataclass(frozen=True, kw_only=True)
class RomemOptions(PoolOptions, BuildOptions):
    tasks: Annotated[PathLike, Flag("Task records, or HotpotQA, 2WikiMultihopQA or MuSiQue.", is_argument=True)] = (
        field(kw_only=False)
    )
    out: Annotated[PathLike, Flag("The operators' file.")]
    variant: Annotated[
        str | None,
        Flag("layouts or lora. Default: lora with --model, else the file's, or layouts.", choices=(LAYOUT_TABLE, LORA)),
    ] = None
    rounds: Annotated[int, Flag("Rounds of exploring and training.", within=(1, 1000))] = 4
    episodes: Annotated[int, Flag("Tasks a round.", within=(1, 1_000_000))] = 128
    rollouts: Annotated[int, Flag("Layouts tried on each, after round 1.", within=(1, 64))] = 6
    strength: Annotated[float, Flag("Of the curriculum; 0 draws models uniformly.", within=(0, 10))] = 1.4
    held_out_tasks: Annotated[int, Flag("Most tasks that pick the best round.", within=(1, 100_000))] = 96
    epochs: Annotated[int, Flag("Passes over the training examples, each round.", within=(1, 1000))] = 2
    learning_rate: Annotated[float, Flag("Peak rate of the adapters.", within=(1e-7, 1))] = 5e-4
    max_minutes: Annotated[float | None, Flag("Size the rounds to end within this time.", within=(0, 10**7))] = None
    dry_run: Annotated[bool, Flag("Only read the inputs and estimate the calls.")] = False

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.models.base_url:
            raise InputError("the operators train on a local --model; give a server's URL in the pool, as base_url")

    @property
    def target(self) -> Path:
        return Path(self.out)
