"""The options of `compile-skill`, the recipes that they choose, and its results."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Annotated, Any

from agentmem_compilers.jobs.build import BuildOptions
from agentmem_compilers.jobs.flags import Flag, ModelName, PathLike, Paths, Texts
from agentmem_compilers.jobs.options import FolderOptions, MirrorOptions
from agentmem_compilers.models.settings import ModelSettings, require_url
from agentmem_compilers.team.settings import TeamOptions, TeamSettings
from agentmem_stores.errors import GateError, InputError

MAX_BYTES = 9_600
MIN_PROMPTS = 2  # one to train on, one to measure on
_EPOCHS = 3
_MOST_DECODED_ROWS = 4096


@dataclass(frozen=True)
class SkillRecipe:
    """The hyperparameters of training. The defaults are those for distilling a skill from its text."""

    steps: int
    batch_size: int
    max_prompts: int
    reply_tokens: int
    requests_a_statement: int  # that are written to test it
    tested_statements: int  # any further ones stay text
    learning_rate: float | None = None  # None is the rate that suits the size
    seed: int = 0
    slot_rate: float = 0.2
    continued_share_of_rate: float = 0.3  # for weights that have been trained before
    decoded_batches: int = 16  # decoding keeps no gradients, so it takes the rows of several batches at once

    @property
    def decoded_rows(self) -> int:
        return min(self.decoded_batches * self.batch_size, _MOST_DECODED_ROWS)

    @property
    def continued_steps(self) -> int:
        return max(1, round(self.steps / 2))


@dataclass(frozen=True, kw_only=True)
class AgentRecipe(SkillRecipe):
    """The hyperparameters for a skill that learns from conversations. `max_prompts` counts assistant turns."""

    held_out_turns: int
    written_prompts: int
    cases_a_kind: int
    training_tokens: int
    fewest_steps: int = 60
    slot_rate: float = 0.35
    continued_share_of_rate: float = 0.5
    decoded_batches: int = 8

    def steps_for(self, batches: int, tokens_a_batch: float) -> int:
        """Return the steps for a few epochs of so many batches, or for as many tokens as training may take."""
        wanted = min(_EPOCHS * batches, round(self.training_tokens / tokens_a_batch))
        return min(self.steps, max(self.fewest_steps, wanted))


_GPU_RECIPE = SkillRecipe(
    steps=300, batch_size=8, max_prompts=256, reply_tokens=128, requests_a_statement=8, tested_statements=128
)
_SMALL_RECIPE = SkillRecipe(
    steps=48, batch_size=4, max_prompts=80, reply_tokens=48, requests_a_statement=4, tested_statements=32
)
_GPU_AGENT_RECIPE = AgentRecipe(
    steps=1500,
    batch_size=16,
    max_prompts=10_000,
    reply_tokens=128,
    requests_a_statement=16,
    tested_statements=128,
    held_out_turns=400,
    written_prompts=512,
    cases_a_kind=96,
    training_tokens=3_000_000,
)
_SMALL_AGENT_RECIPE = AgentRecipe(
    steps=400,
    batch_size=8,
    max_prompts=4_000,
    reply_tokens=48,
    requests_a_statement=8,
    tested_statements=32,
    held_out_turns=96,
    written_prompts=128,
    cases_a_kind=16,
    training_tokens=240_000,
)


@dataclass(frozen=True)
class SkillResult:
    """The outcome of a build for one skill.

    `status` is compiled, unchanged, guarded anew when only its guard's thresholds changed, or unwritten when a gate
    failed. `report` has the other measurements.
    """

    name: str
    path: Path
    bytes: int
    fidelity: float
    status: str
    uncompiled: tuple[str, ...]
    report: Mapping[str, Any]


@dataclass(frozen=True)
class Estimate:
    """The cost of a build that finds nothing cached and tries all `sizes`. The time of a --teacher is not counted.

    `statements` are those of the skill's text, each of which stays text unless the build finds that it need not.
    """

    name: str
    prompts: int
    sizes: list[str]
    seconds: float
    memory_bytes: int
    statements: list[str]


@dataclass(frozen=True)
class CompiledSkills:
    """Each of `skills` has a `name`, `path`, `bytes`, `fidelity`, `status` and `report`. A dry run has `estimates`."""

    skills: list[SkillResult]
    pruned: list[str]
    skipped: list[str]
    estimates: Sequence[Estimate] = ()
    is_dry_run: bool = False

    def record(self) -> dict[str, object]:
        if self.is_dry_run:
            return {
                "dry_run": True,
                "skills": [*map(vars, self.estimates)],
                "seconds": sum(estimate.seconds for estimate in self.estimates),
                "memory_bytes": max((estimate.memory_bytes for estimate in self.estimates), default=0),
                "skipped": self.skipped,
            }
        skills = [{**skill.report, **vars(skill)} for skill in self.skills]
        for skill in skills:
            del skill["report"]
        return {"skills": skills, "pruned": self.pruned, "skipped": self.skipped}

    def failed_gate(self, min_fidelity: float | None) -> "FidelityError | None":
        weak = [f"{skill.name} {skill.fidelity:.3f}" for skill in self.skills if skill.fidelity < (min_fidelity or 0)]
        faults = [f"{skill.name} is {fault}" for skill in self.skills for fault in skill.report.get("worse", ())]
        faults += [f"under --min-fidelity {min_fidelity}: {', '.join(weak)}"] if weak else []
        return FidelityError("; ".join([*faults, "the library was not changed"]), self) if faults else None


class FidelityError(GateError):
    """A skill's fidelity is under `min_fidelity`, or an agent is worse than its text or than its last version.

    The library was left as it was; `result` has the measurements.
    """

    def __init__(self, message: str, result: CompiledSkills) -> None:
        super().__init__(message)
        self.result = result


@dataclass(frozen=True, kw_only=True)
class CompileOptions(FolderOptions, MirrorOptions, TeamOptions, BuildOptions):
    sources: Annotated[
        Paths | None, Flag("Skill folders, .md or .txt files, folders of either, or -.", "[SOURCE]...", True)
    ] = field(default=None, kw_only=False)
    out: Annotated[PathLike, Flag("The skill library to create or add to.")]
    system_file: Annotated[PathLike | None, Flag("A plain system prompt to compile.")] = None
    tools: Annotated[PathLike | None, Flag("The agent's tools: OpenAI, Anthropic, MCP or Pydantic.")] = None
    examples: Annotated[Paths | None, Flag("Conversations, logs or recorded traffic to learn from.", "PATH...")] = None
    outcomes: Annotated[PathLike | None, Flag("Which of the examples failed, if they do not say.")] = None
    teacher: Annotated[ModelName | None, Flag("Writes the examples; at --base-url if given.", "MODEL")] = None
    max_bytes: Annotated[int, Flag("The most that a skill's file may take.", within=(4_096, 2**40))] = MAX_BYTES
    max_error: Annotated[
        float, Flag("Most of an agent's guarded turns that may differ from its logs.", within=(0.001, 0.25))
    ] = 0.05
    read_only: Annotated[Texts | None, Flag("A tool that changes nothing; repeatable.", "TOOL")] = None
    pin: Annotated[Texts | None, Flag("A heading or phrase that stays text; repeatable.", "TEXT")] = None
    signatures: Annotated[bool, Flag("Keep the names of tools and arguments as text. Default: if it helps.")] = False
    slots: Annotated[bool, Flag("Train slots, which share a batch with other skills, and no LoRA.")] = False
    dry_run: Annotated[bool, Flag("Check the inputs, list statements, and estimate time and memory.")] = False
    prompts: Annotated[PathLike | None, Flag("Question records to train on.")] = None
    train_reader: Annotated[bool, Flag("Train the reader with all the library's skills.")] = False
    prune: Annotated[bool, Flag("Drop every skill whose source is gone, given or not.")] = False
    min_fidelity: Annotated[float | None, Flag("Fail, and write nothing, below this.", within=(0, 1))] = None
    keys: Annotated[
        str | None, Flag("Pick skills with the encoder (default) or the model.", choices=("encoder", "model"))
    ] = None
    steps: Annotated[int | None, Flag("Training steps. Default: by device.", within=(1, 1_000_000))] = None
    batch_size: Annotated[int | None, Flag("Prompts a step; lower it if memory runs out.", within=(1, 1024))] = None
    max_prompts: Annotated[
        int | None, Flag("Prompts to use or write for each skill.", within=(MIN_PROMPTS, 10_000))
    ] = None
    held_out_prompts: Annotated[
        int | None, Flag("Of those, how many to measure on. Default: 15 %.", within=(1, 10_000))
    ] = None
    reply_tokens: Annotated[int | None, Flag("Longest reply to train on.", within=(1, 8192))] = None
    learning_rate: Annotated[
        float | None, Flag("Peak rate. Default: by the kind and size of the weights.", within=(1e-6, 10))
    ] = None
    form: Annotated[
        str,
        Flag(
            "auto: what is not shown to be learned stays text. Or compiled, hybrid or lora.",
            choices=("auto", "compiled", "hybrid", "lora"),
        ),
    ] = "auto"
    team_steps: Annotated[
        int | None, Flag("Steps through the team. Default: half of --steps.", within=(1, 1_000_000))
    ] = None

    def __post_init__(self) -> None:
        super().__post_init__()
        in_team = bool(self.team) and not self.has_text_team
        if self.team_steps and not in_team:
            raise InputError("--team-steps needs --team")
        if not (self.sources or self.system_file or self.examples):
            raise InputError("give a SOURCE to compile, or --system-file")
        self.mirror.require_compatible(prune=self.prune)
        if self.outcomes and not self.examples:
            raise InputError("--outcomes needs --examples, the logs that they are about")
        if in_team and (self.tools or self.examples or self.teacher or self.max_bytes != MAX_BYTES):
            raise InputError("--team takes none of --tools, --examples, --teacher and --max-bytes")
        if self.pin and self.form == "compiled":
            raise InputError("--pin keeps text, which --form compiled forbids; drop one of them")
        if self.form == "lora" and (in_team or self.train_reader or self.slots):
            raise InputError("--form lora has no reader, and takes none of --team, --train-reader and --slots")
        if self.signatures and not (self.tools or self.examples):
            raise InputError("--signatures needs --tools or --examples")
        require_url(self.base_url)
        if self.base_url and not self.teacher:
            raise InputError(
                "a skill trains on a model's hidden states, which no server gives; drop --base-url, or name the "
                "server's model as --teacher"
            )

    @property
    def target(self) -> Path:
        return Path(self.out)

    @property
    def models(self) -> ModelSettings:
        """The student's models. A server is only ever the teacher's."""
        return replace(self, base_url=None).models if self.base_url else super().models

    @property
    def needs_lora(self) -> bool:
        return self.form == "lora"

    @property
    def needs_guard(self) -> bool:
        return True

    @property
    def has_text_team(self) -> bool:
        """A text team is no error, since it may come from a config file that all commands share."""
        return (self.team or "").lower() == "text"

    @cached_property
    def latent_team(self) -> TeamSettings | None:
        team = self.team_settings(self.encoding)
        return None if self.has_text_team else team

    def chosen(self) -> dict[str, Any]:
        """Return the hyperparameters that the user set.

        Only these make a build stale. The defaults depend on the device, and all machines must agree on staleness.
        """
        names = ("steps", "batch_size", "max_prompts", "reply_tokens", "learning_rate", "seed")
        return {name: value for name in names if (value := getattr(self, name)) is not None}

    def most_prompts(self, is_imitated: bool) -> int:
        """Return how many prompts, or turns of examples, a build on any device may use."""
        return max(self.max_prompts or 0, (_GPU_AGENT_RECIPE if is_imitated else _GPU_RECIPE).max_prompts)

    def text_recipe(self, *, on_gpu: bool) -> SkillRecipe:
        return replace(_GPU_RECIPE if on_gpu else _SMALL_RECIPE, **self.chosen())

    def agent_recipe(self, *, on_gpu: bool) -> AgentRecipe:
        recipe = _GPU_AGENT_RECIPE if on_gpu else _SMALL_AGENT_RECIPE
        return replace(
            recipe,
            **self.chosen(),
            fewest_steps=self.steps or recipe.fewest_steps,
            held_out_turns=self.held_out_prompts or recipe.held_out_turns,
            written_prompts=self.max_prompts or recipe.written_prompts,
        )
