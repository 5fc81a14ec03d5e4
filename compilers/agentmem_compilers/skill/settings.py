"""The settings of a skill build."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from agentmem_compilers.models.settings import ModelSettings, require_range, require_url
from agentmem_compilers.team.settings import TeamSettings
from agentmem_stores.errors import InputError
from agentmem_stores.mirroring import Mirror
from agentmem_stores.skill_file import MAX_BYTES

KEY_KINDS = ("encoder", "model")
FORMS = ("auto", "compiled", "hybrid", "lora")
_FEWEST_BYTES = 4_096
MIN_PROMPTS = 2  # one to train on, one to measure on


@dataclass(frozen=True)
class Recipe:
    """The hyperparameters for distilling a skill from its text."""

    steps: int
    batch_size: int
    max_prompts: int
    reply_tokens: int
    learning_rate: float = 0.2
    seed: int = 0

    @property
    def decoded_rows(self) -> int:
        """The batch size for decoding, which keeps no gradients and so can be larger. --batch-size scales it too."""
        return min(16 * self.batch_size, 4096)


@dataclass(frozen=True)
class AgentRecipe:
    """The hyperparameters for a skill that learns from conversations. `max_prompts` counts assistant turns.

    If `steps` is None, the number of steps follows from the number of turns, up to `most_steps`.
    """

    batch_size: int
    max_prompts: int
    reply_tokens: int
    most_steps: int
    held_out_turns: int
    written_prompts: int
    steps: int | None = None
    learning_rate: float = 0.35
    rounds: int = 1
    seed: int = 0

    @property
    def decoded_rows(self) -> int:
        return min(8 * self.batch_size, 4096)

    def steps_for(self, turns: int, *, is_lora: bool = False, is_continued: bool = False) -> int:
        """A LoRA needs fewer steps than a memory, and a memory that starts from a smaller one needs fewer still."""
        steps = self.steps or min(self.most_steps, max(_FEWEST_STEPS, _EPOCHS * turns // self.batch_size))
        return max(
            1, round(steps * (_LORA_SHARE_OF_STEPS if is_lora else _CONTINUED_SHARE_OF_STEPS if is_continued else 1))
        )


_FEWEST_STEPS, _EPOCHS, _LORA_SHARE_OF_STEPS, _CONTINUED_SHARE_OF_STEPS = 60, 3, 0.6, 0.25
_GPU_AGENT_RECIPE = AgentRecipe(16, 10_000, 128, most_steps=1500, held_out_turns=400, written_prompts=512)
_SMALL_AGENT_RECIPE = AgentRecipe(8, 4_000, 64, most_steps=400, held_out_turns=96, written_prompts=128)
_GPU_RECIPE = Recipe(steps=300, batch_size=8, max_prompts=256, reply_tokens=128)
_SMALL_RECIPE = Recipe(steps=48, batch_size=4, max_prompts=80, reply_tokens=48)


@dataclass(frozen=True, kw_only=True)
class CompileSettings:
    """Each field is the flag of the same name. A training field left at None gets a default that suits the device.

    `teacher_url` is what --base-url sets beside --teacher.
    """

    sources: Sequence[Path] = ()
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
    system_file: Path | None = None
    tools: Path | None = None
    examples: Sequence[Path] = ()
    outcomes: Path | None = None
    teacher: str | None = None
    teacher_url: str | None = None
    pin: Sequence[str] = ()
    max_bytes: int = MAX_BYTES
    rounds: int | None = None
    signatures: bool = False
    held_out_prompts: int | None = None
    mirror: Mirror = field(default_factory=Mirror)

    def __post_init__(self) -> None:
        require_range("--min-fidelity", self.min_fidelity, 0, 1)
        require_range("--steps", self.steps, 1, 1_000_000)
        require_range("--batch-size", self.batch_size, 1, 1024)
        require_range("--max-prompts", self.max_prompts, MIN_PROMPTS, 10_000)
        require_range("--held-out-prompts", self.held_out_prompts, 1, 10_000)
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
        require_range("--max-bytes", self.max_bytes, _FEWEST_BYTES, 2**40)
        require_range("--rounds", self.rounds, 1, 10)
        if not self.sources and not self.system_file:
            raise InputError("give a SOURCE to compile, or --system-file")
        self.mirror.require_compatible(prune=self.prune)
        if self.outcomes and not self.examples:
            raise InputError("--outcomes needs --examples, the logs that they are about")
        if self.team and (self.tools or self.examples or self.teacher or self.max_bytes != MAX_BYTES):
            raise InputError("--team takes none of --tools, --examples, --teacher and --max-bytes")
        if self.pin and self.form == "compiled":
            raise InputError("--pin keeps text, which --form compiled forbids; drop one of them")
        if self.form == "lora" and (self.team or self.train_reader):
            raise InputError("--form lora has no reader, and takes neither --team nor --train-reader")
        if self.signatures and not (self.tools or self.examples):
            raise InputError("--signatures needs --tools or --examples")
        require_url(self.teacher_url)
        if self.models.base_url:
            raise InputError(
                "a skill trains on a model's hidden states, which no server gives; drop --base-url, or name the "
                "server's model as --teacher"
            )

    def chosen(self) -> dict[str, int | float]:
        """Return the hyperparameters that the user set.

        Only these make a build stale. The defaults depend on the device, and all machines must agree on staleness.
        """
        return {name: value for name in vars(_SMALL_RECIPE) if (value := getattr(self, name)) is not None}

    def most_prompts(self, is_imitated: bool) -> int:
        """Return how many prompts, or turns of examples, a build on any device may use."""
        return max(self.max_prompts or 0, (_GPU_AGENT_RECIPE if is_imitated else _GPU_RECIPE).max_prompts)

    def recipe(self, on_gpu: bool) -> Recipe:
        return replace(_GPU_RECIPE if on_gpu else _SMALL_RECIPE, **self.chosen())  # type: ignore[arg-type]

    def agent_recipe(self, on_gpu: bool) -> AgentRecipe:
        recipe = _GPU_AGENT_RECIPE if on_gpu else _SMALL_AGENT_RECIPE
        recipe = replace(recipe, **self.chosen(), rounds=self.rounds or recipe.rounds)  # type: ignore[arg-type]
        recipe = replace(recipe, held_out_turns=self.held_out_prompts or recipe.held_out_turns)
        return replace(recipe, written_prompts=self.max_prompts or recipe.written_prompts)
