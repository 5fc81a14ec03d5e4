"""The settings of training the operators, and of calling a pool."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from agentmem_compilers.jobs.flags import Flag, Options, PathLike
from agentmem_compilers.jobs.options import CommonOptions
from agentmem_compilers.models.settings import ModelSettings, require_range
from agentmem_compilers.progress import Progress
from agentmem_stores.errors import InputError

if TYPE_CHECKING:
    from agentmem_stores.sources.kinds import PoolModel


_SAMPLED_TASKS = 10_000
LAYOUT_TABLE, LORA = VARIANTS = ("layouts", "lora")
SHORTLIST = 10
"""The most entries of a bank that a reader gets."""


@dataclass(frozen=True)
class PoolSettings:
    """`memory` is the GiB that the weights of local models may take at once. `folder` is where the pool's file is."""

    memory: float = 8.0
    batch_size: int = 16
    answer_tokens: int = 24
    max_calls: int | None = None
    folder: Path = Path()

    def __post_init__(self) -> None:
        require_range("--pool-memory", self.memory, 0, 1_000_000)
        require_range("--batch-size", self.batch_size, 1, 4096)
        require_range("--answer-tokens", self.answer_tokens, 1, 100_000)
        require_range("--max-calls", self.max_calls, 0, 10**12)


@dataclass(frozen=True)
class Recipe:
    """What decides the operators, besides the tasks and the models. A `strength` of 0 draws models uniformly."""

    episodes: int = 128
    rollouts: int = 6
    strength: float = 1.4
    held_out: int = 96
    epochs: int = 2
    learning_rate: float = 5e-4
    seed: int = 0

    def __post_init__(self) -> None:
        require_range("--episodes", self.episodes, 1, 1_000_000)
        require_range("--rollouts", self.rollouts, 1, 64)
        require_range("--strength", self.strength, 0, 10)
        require_range("--held-out", self.held_out, 1, 100_000)
        require_range("--epochs", self.epochs, 1, 1000)
        require_range("--learning-rate", self.learning_rate, 1e-7, 1)
        require_range("--seed", self.seed, 0, 2**32 - 1)


@dataclass(frozen=True, kw_only=True)
class RomemSettings:
    """`models` names the operators' own model, and the encoder of profiles.

    A `variant` of None is `lora` if a model is named, or else that of the file at `out`, or else `layouts`.
    `max_minutes` count from `started`, a reading of `time.monotonic`, or else from the call that trains.
    """

    out: Path
    rounds: int = 4
    recipe: Recipe = field(default_factory=Recipe)
    pool: PoolSettings = field(default_factory=PoolSettings)
    models: ModelSettings = field(default_factory=ModelSettings)
    max_minutes: float | None = None
    force: bool = False
    variant: str | None = None
    started: float | None = None

    @property
    def most_tasks(self) -> int:
        """How many tasks to sample from a very large file."""
        return max(_SAMPLED_TASKS, self.rounds * self.recipe.episodes + self.recipe.held_out)

    def __post_init__(self) -> None:
        if self.variant not in (None, *VARIANTS):
            raise InputError(f"--variant must be {' or '.join(VARIANTS)}, not {self.variant!r}")
        require_range("--rounds", self.rounds, 1, 1000)
        require_range("--max-minutes", self.max_minutes, 0, 10**7)
        if self.models.base_url:
            raise InputError("the operators train on a local --model; give a server's URL in the pool, as base_url")


@dataclass(frozen=True, kw_only=True)
class PoolOptions(Options):
    pool: Annotated[PathLike | None, Flag("The models that write and read, in YAML.")] = None
    pool_memory: Annotated[float, Flag("GiB for local models' weights.")] = PoolSettings.memory
    answer_tokens: Annotated[int, Flag("Longest reply of a pool model.")] = PoolSettings.answer_tokens
    max_calls: Annotated[int | None, Flag("Stop after this many calls to the pool; the next run goes on.")] = None

    def pool_models(self, common: CommonOptions, progress: Progress) -> "list[PoolModel]":
        from agentmem_compilers.romem.profiles import with_relative_ids
        from agentmem_stores.sources.kinds import POOL_MODEL

        if not self.pool:
            raise InputError("--pool is needed: a YAML file that lists `models`, each with an `id`")
        return with_relative_ids(common.read(self.pool, POOL_MODEL, progress).items, Path(self.pool).parent)

    def pool_settings(self, batch_size: int) -> PoolSettings:
        folder = Path(self.pool).parent if self.pool else Path()
        return PoolSettings(self.pool_memory, batch_size, self.answer_tokens, self.max_calls, folder)
