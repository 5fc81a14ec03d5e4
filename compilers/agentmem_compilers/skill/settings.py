"""The settings of a skill build."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from agentmem_compilers.models.settings import ModelSettings, require_range
from agentmem_compilers.team.settings import TeamSettings
from agentmem_stores.errors import InputError

KEY_KINDS = ("encoder", "model")
FORMS = ("auto", "compiled", "hybrid")
MIN_PROMPTS = 2  # one to train on, one to measure on


@dataclass(frozen=True)
class Recipe:
    """What decides a skill's memory, besides its source, the model and the reader."""

    steps: int
    batch_size: int
    max_prompts: int
    reply_tokens: int
    learning_rate: float = 0.1
    seed: int = 0

    @property
    def decoded_rows(self) -> int:
        """Decoding keeps no gradients, so its batches are larger. One flag still lowers both."""
        return min(16 * self.batch_size, 4096)


_GPU_RECIPE = Recipe(steps=300, batch_size=8, max_prompts=256, reply_tokens=128)
_SMALL_RECIPE = Recipe(steps=150, batch_size=4, max_prompts=128, reply_tokens=48)


@dataclass(frozen=True, kw_only=True)
class CompileSettings:
    """Each field is the flag of the same name. A training field left at None gets a default that suits the device."""

    sources: Sequence[Path]
    out: Path
    prompts: Path | None = None
    train_reader: bool = False
    prune: bool = False
    force: bool = False
    min_fidelity: float | None = None
    keys: str | None = None
    steps: int | None = None
    batch_size: int | None = None
    max_prompts: int | None = None
    reply_tokens: int | None = None
    learning_rate: float | None = None
    seed: int = 0
    encoding: str = "utf-8"
    skip_bad: bool = False
    models: ModelSettings = field(default_factory=ModelSettings)
    form: str = "auto"
    team: TeamSettings | None = None
    team_steps: int | None = None

    def __post_init__(self) -> None:
        require_range("--min-fidelity", self.min_fidelity, 0, 1)
        require_range("--steps", self.steps, 1, 1_000_000)
        require_range("--batch-size", self.batch_size, 1, 1024)
        require_range("--max-prompts", self.max_prompts, MIN_PROMPTS, 10_000)
        require_range("--reply-tokens", self.reply_tokens, 1, 8192)
        require_range("--learning-rate", self.learning_rate, 1e-6, 10)
        require_range("--seed", self.seed, 0, 2**32 - 1)
        if self.keys not in (None, *KEY_KINDS):
            raise InputError(f"--keys must be {' or '.join(KEY_KINDS)}, not {self.keys!r}")
        require_range("--team-steps", self.team_steps, 1, 1_000_000)
        if self.form not in FORMS:
            raise InputError(f"--form must be one of {', '.join(FORMS)}, not {self.form!r}")
        if self.team and self.team.kind != "latent":
            raise InputError("a text team's roles are single agents, so a skill for them needs no --team")
        if self.team_steps and not self.team:
            raise InputError("--team-steps needs --team")
        if self.models.base_url:
            raise InputError("a skill trains on a model's hidden states, which no server gives; drop --base-url")

    def chosen(self) -> dict[str, int | float]:
        """The parts of the recipe that the user set. Only these make a build stale, so that machines agree."""
        return {name: value for name in vars(_SMALL_RECIPE) if (value := getattr(self, name)) is not None}

    def recipe(self, on_gpu: bool) -> Recipe:
        return replace(_GPU_RECIPE if on_gpu else _SMALL_RECIPE, **self.chosen())  # type: ignore[arg-type]
