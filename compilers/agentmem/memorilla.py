"""`agentmem.build_memorilla`"""

from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from agentmem.building import Build
from agentmem_compilers.jobs.build import BuildContext, Staleness
from agentmem_compilers.jobs.flags import Flag, ModelName, PathLike, as_name, as_path
from agentmem_compilers.jobs.keywords import taking
from agentmem_compilers.progress import Note, Progress
from agentmem_stores.errors import InputError
from agentmem_stores.staleness import StaleError

if TYPE_CHECKING:
    from agentmem_compilers.memorilla.build import ModuleResult

_OF_EITHER = ("steps", "batch_size", "held_out", "seed", "soft_tokens", "learning_rate")
_OF_GAMES = ("group", "turns")
_OF_DOCUMENTS = ("variant", "cosine_weight", "shortlist", "warm_steps", "written_questions", "answer_tokens")


@dataclass(frozen=True, kw_only=True)
class BuildMemorilla(Build["ModuleResult"]):
    store: Annotated[PathLike | None, Flag("A document store.", is_argument=True)] = field(default=None, kw_only=False)
    out: Annotated[PathLike, Flag("The module's file.")]
    qa: Annotated[PathLike | None, Flag("Question records with answers. Default: made from the documents.")] = None
    from_: Annotated[
        ModelName | None, Flag("An earlier module, or a published checkpoint: a folder or hub id.", "CHECKPOINT")
    ] = None
    min_gain: Annotated[float | None, Flag("Fail unless right documents beat wrong by this.")] = None
    soft_tokens: Annotated[int | None, Flag("Tokens that the module writes. Default: 16, or 32 for tokens.")] = None
    variant: Annotated[str | None, Flag("tokens for prose; slots (default), self-attention or retrieval-init.")] = None
    cosine_weight: Annotated[float | None, Flag("Of the prior. Default: 30; the paper: 0.")] = None
    shortlist: Annotated[int | None, Flag("Passages read a question; 0 is all. Default: 32, or 3 for tokens.")] = None
    warm_steps: Annotated[int | None, Flag("Steps without the model. Default: by device.")] = None
    steps: Annotated[int | None, Flag("Steps through the model. Default: by device.")] = None
    batch_size: Annotated[int | None, Flag("Questions a step; lower it if memory runs out.")] = None
    learning_rate: Annotated[float | None, Flag("Peak rate of --steps.")] = None
    held_out: Annotated[int | None, Flag("Most questions kept for the control and the chooser.")] = None
    written_questions: Annotated[int | None, Flag("Without --qa, how many to write.")] = None
    answer_tokens: Annotated[int | None, Flag("Longest answer to train and measure on.")] = None
    train_on_scoped: Annotated[bool, Flag("Train on every scope; any can then learn of all.")] = False
    env: Annotated[PathLike | None, Flag("Train by reward: a folder of TextWorld games, or a .py file.")] = None
    group: Annotated[int | None, Flag("With --env, games of each task a step. Default: 8.")] = None
    turns: Annotated[int | None, Flag("With --env, most turns a game. Default: 8.")] = None

    def __post_init__(self) -> None:
        if (self.store is None) == (self.env is None):
            raise InputError("give either a STORE or --env")
        if unused := next(iter(self._given(*(("qa", "from_", *_OF_DOCUMENTS) if self.env else _OF_GAMES))), None):
            flag = unused.rstrip("_").replace("_", "-")
            raise InputError(f"--{flag} {'does not go with' if self.env else 'needs'} --env")

    @property
    def target(self) -> Path:
        return Path(self.out)

    def _staleness(self, context: BuildContext) -> Staleness:
        from agentmem_compilers.memorilla.build import GainError

        try:
            return Staleness(None, record_of(self._module(context.progress, check=True)))
        except StaleError as error:
            return Staleness(error, {})
        except GainError as error:
            return Staleness(None, record_of(error.result), error)

    def _build(self, context: BuildContext) -> "ModuleResult":
        result = self._module(context.progress, check=False)
        context.read.extend(result.read)
        return result

    def _module(self, progress: Progress, check: bool) -> "ModuleResult":
        from agentmem_compilers.memorilla.build import GainError, build_module
        from agentmem_compilers.memorilla.reward.build import build_by_reward
        from agentmem_compilers.memorilla.reward.settings import RewardRecipe, RewardSettings
        from agentmem_compilers.memorilla.settings import ModuleSettings

        shared: dict[str, Any] = {"out": self.target, "models": self.models} | self._given("min_gain", "force")
        try:
            if self.env:
                recipe = RewardRecipe(**self._given(*_OF_EITHER, *_OF_GAMES))
                rewarded = RewardSettings(env=Path(self.env), recipe=recipe, **shared)
                result = build_by_reward(rewarded, progress, check=check)
            else:
                shared |= {"store": as_path(self.store), "qa": as_path(self.qa), "start": as_name(self.from_)}
                shared |= self._given("encoding", "skip_bad", "train_on_scoped", *_OF_EITHER, *_OF_DOCUMENTS)
                result = build_module(ModuleSettings(**shared), progress, check=check)
        except GainError as error:
            _report(error.result, progress)
            raise
        _report(result, progress)
        return result

    def _given(self, *names: str) -> dict[str, Any]:
        return {name: value for name in names if (value := getattr(self, name)) is not None}


@taking(BuildMemorilla)
def build_memorilla(build: BuildMemorilla) -> "ModuleResult":
    """Train or import a module that reads a store's documents as soft tokens.

    Returns:
        Its `path`, `parameters`, `bytes` and `status`, and a `report` with the held-out scores beside their controls.

    Example:
        module = agentmem.build_memorilla("docs", out="module.safetensors")
        print(module.report["control"])
    """
    return build.make(build.reporter)


def record_of(result: "ModuleResult") -> dict[str, object]:
    """As `build-memorilla --json` prints it."""
    return {name: value for name, value in vars(result).items() if name not in ("report", "read")} | dict(result.report)


def _report(result: "ModuleResult", progress: Progress) -> None:
    report = result.report
    if report.get("ignores_documents"):
        soft, wrong = (report["control"][name]["score"] for name in ("soft", "wrong"))
        scores = f"{soft:.2f} with the right ones and {wrong:.2f} with wrong ones, on {report['held_out']} question(s)"
        progress(Note(f"the module ignores its documents, as far as can be told: {scores}; avoid --mode soft", True))
    if not report.get("has_chooser", True):
        progress(Note("too few held-out questions to fit a chooser, so hybrid gives soft tokens and passages together"))
