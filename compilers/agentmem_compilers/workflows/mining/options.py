"""The options of `mine-skills`, and its result."""

from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Annotated, Any

from agentmem_compilers.jobs.build import BuildOptions
from agentmem_compilers.jobs.flags import Flag, ModelName, PathLike, valid_text
from agentmem_compilers.models.generator import Decoding
from agentmem_compilers.models.request import DEFAULT_SYSTEM
from agentmem_compilers.models.settings import ModelSettings
from agentmem_compilers.team.settings import TeamOptions
from agentmem_stores.errors import InputError

RECORD = "mining.json"


@dataclass(frozen=True, kw_only=True)
class MinedSkills:
    """`status` is `mined` or `unchanged`. `rejected` has each draft that was not kept, with the reason.

    Of `tasks` that were attempted, `solved` passed at least once, and `pairs` have a failed attempt beside a solved
    one or their own answer.
    """

    status: str
    skills: list[dict[str, Any]]
    rejected: list[dict[str, Any]]
    tasks: int
    solved: int
    pairs: int
    held_out: int
    skipped: list[str]

    def record(self) -> dict[str, object]:
        return vars(self)


@dataclass(frozen=True, kw_only=True)
class MineOptions(TeamOptions, BuildOptions):
    tasks: Annotated[PathLike, Flag("Question records with `answers`, `pattern` or `forbid`.", is_argument=True)] = (
        field(kw_only=False)
    )
    out: Annotated[PathLike, Flag("The folder for the skills that helped.")]
    attempts: Annotated[int, Flag("Attempts at each task.", within=(2, 1000))] = 4
    candidates: Annotated[int, Flag("Most drafts to try.", within=(1, 1000))] = 6
    held_out_share: Annotated[float, Flag("Of the tasks, to try drafts on.", within=(0.01, 0.99))] = 0.5
    alpha: Annotated[float, Flag("Accepted chance of keeping a useless skill.", within=(1e-9, 1))] = 0.05
    writer: Annotated[ModelName | None, Flag("Model that writes the skills; at --base-url if given.")] = None
    single: Annotated[bool, Flag("Attempt the tasks with one agent, not a team.")] = False
    system: Annotated[str, Flag("System instruction.")] = DEFAULT_SYSTEM
    max_new_tokens: Annotated[int, Flag("Longest attempt.")] = Decoding.max_new_tokens
    temperature: Annotated[float, Flag("Of the attempts.")] = 0.8
    batch_size: Annotated[int, Flag("Tasks at once; lower it if memory runs out.")] = Decoding.batch_size

    def __post_init__(self) -> None:
        super().__post_init__()
        valid_text(self.system, "--system")
        if not self.decoding.temperature:
            raise InputError("at --temperature 0 all attempts at a task are the same; raise it")

    @property
    def target(self) -> Path:
        return Path(self.out)

    @property
    def decoding(self) -> Decoding:
        """Of the attempts. The held-out tasks are answered greedily."""
        return Decoding(self.max_new_tokens, self.temperature, self.seed, self.batch_size)

    @property
    def attempter_models(self) -> ModelSettings:
        """With a `writer`, the server at `base_url` is the writer's alone."""
        return (replace(self, base_url=None) if self.writer else self).models

    @property
    def writer_models(self) -> ModelSettings | None:
        """None if the model that attempts the tasks also writes the skills."""
        return replace(self, model=self.writer).models if self.writer else None
