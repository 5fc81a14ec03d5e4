"""The settings of training a module by reward."""

from dataclasses import dataclass, field
from pathlib import Path

from agentmem_compilers.models.settings import ModelSettings, require_range
from agentmem_stores.errors import InputError


@dataclass(frozen=True, kw_only=True)
class RewardRecipe:
    """A step takes `batch_size` tasks, and plays `group` games of each. A game has at most `turns` turns."""

    steps: int = 100
    batch_size: int = 4
    group: int = 8
    turns: int = 8
    held_out: int = 100
    soft_tokens: int = 8
    learning_rate: float = 5e-4
    seed: int = 0

    def __post_init__(self) -> None:
        limits = {"steps": (1, 10**7), "batch_size": (1, 1024), "group": (2, 1024), "turns": (2, 1000)}
        limits |= {"held_out": (1, 100_000), "soft_tokens": (1, 4096), "seed": (0, 2**32 - 1)}
        for name, (low, high) in limits.items():
            require_range("--" + name.replace("_", "-"), getattr(self, name), low, high)
        require_range("--learning-rate", self.learning_rate, 1e-7, 1)


@dataclass(frozen=True, kw_only=True)
class RewardSettings:
    """`min_gain` is the least lead, in the share of held-out games won, over no module and over an untrained one."""

    env: Path
    out: Path
    force: bool = False
    min_gain: float | None = None
    recipe: RewardRecipe = field(default_factory=RewardRecipe)
    models: ModelSettings = field(default_factory=ModelSettings)

    def __post_init__(self) -> None:
        require_range("--min-gain", self.min_gain, -1, 1)
        if self.models.base_url:
            raise InputError("a module trains on a model's input embeddings, which no server takes; drop --base-url")
