"""The options of the guideline jobs, and the groups that several of them share."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field, fields, replace
from pathlib import Path
from typing import Annotated, Any

from agentmem_compilers.jobs.build import BuildOptions
from agentmem_compilers.jobs.flags import Flag, ModelName, Options, PathLike, Paths, Texts, as_texts, valid_text
from agentmem_compilers.jobs.options import CommonOptions, FolderOptions
from agentmem_compilers.models.request import DEFAULT_SYSTEM
from agentmem_compilers.models.settings import ModelSettings, require_range
from agentmem_stores.errors import InputError

Repo = Annotated[str | Path | None, Flag("Only what fits this repository: its folder, URL or name.", "REPO")]

_COUNT = (0, 10**9)
_LEAST_PROMPT_TOKENS = 768


@dataclass(frozen=True, kw_only=True)
class DeliveryOptions(Options):
    """How guidelines are selected for a task.

    An option that is not given comes from the store's calibration for the model, or else from `DEFAULT_DELIVERY`.
    """

    select: Annotated[
        str | None,
        Flag(
            "Pick guidelines by cosine (default), llm, priority; or all.", choices=("cosine", "llm", "priority", "all")
        ),
    ] = None
    budget: Annotated[
        int | None, Flag("Most tokens of guidelines. Default: 512; none for all.", "TOKENS", within=_COUNT)
    ] = None
    core: Annotated[int | None, Flag("Best guidelines that every task gets. Default: 2.", within=_COUNT)] = None
    core_tasks: Annotated[int | None, Flag("Tasks behind a core guideline. Default: 3.", within=_COUNT)] = None
    picks: Annotated[int | None, Flag("Guidelines picked for the task. Default: 5.", within=_COUNT)] = None
    floor: Annotated[float | None, Flag("Least cosine of a pick. Default: by encoder.", within=(-1, 1))] = None

    def over(self, defaults: "DeliveryOptions") -> "DeliveryOptions":
        """Return these options, with any that is not given taken from `defaults`."""
        return DeliveryOptions(**_given(defaults) | _given(self))


DEFAULT_DELIVERY = DeliveryOptions(select="cosine", core=2, core_tasks=3, picks=5)
DEFAULT_BUDGET = 512
"""The token budget of every selection except `all`, which has no budget unless one is given."""


def delivery_record(delivery: DeliveryOptions) -> dict[str, Any]:
    """Return the options as a calibration stores and prints them. That format calls `picks` `top`."""
    return {"top" if name == "picks" else name: value for name, value in _given(delivery).items()}


def recorded_delivery(record: Mapping[str, Any]) -> DeliveryOptions:
    return DeliveryOptions(**{"picks" if name == "top" else name: value for name, value in record.items()})


def _given(delivery: DeliveryOptions) -> dict[str, Any]:
    """A job that inherits these options has others too, which are left out."""
    values = {field.name: getattr(delivery, field.name) for field in fields(DeliveryOptions)}
    return {name: value for name, value in values.items() if value is not None}


@dataclass(frozen=True, kw_only=True)
class CallOptions(CommonOptions):
    """How the model that writes guidelines is called."""

    max_calls: Annotated[int | None, Flag("Stop after this many model calls; the next run goes on.", within=_COUNT)] = (
        None
    )
    offline: Annotated[bool, Flag("Replay cached replies, and call no model.")] = False
    context_tokens: Annotated[
        int | None, Flag("Prompt and reply. Default: the model's, up to 8192; a server's 4096.")
    ] = None
    reply_tokens: Annotated[int, Flag("Longest reply of the model that writes guidelines.", within=(16, 100_000))] = 512
    retries: Annotated[int, Flag("Further calls after an invalid reply.", within=(0, 10))] = 2
    concurrency: Annotated[int, Flag("Calls at once; lower it if memory runs out.", within=(1, 256))] = 8

    def __post_init__(self) -> None:
        super().__post_init__()
        require_range("--context-tokens", self.context_tokens, self.reply_tokens + _LEAST_PROMPT_TOKENS, 10_000_000)


@dataclass(frozen=True, kw_only=True)
class GeneratorOptions(CommonOptions):
    """The agent that attempts tasks. With no `generator`, the model answers each task in one turn."""

    generator: Annotated[str | None, Flag("Your agent: reads a task as JSON, prints its log or answer.", "COMMAND")] = (
        None
    )
    timeout: Annotated[float, Flag("Seconds that the generator may take for a task.", within=(0.01, 10**6))] = 600
    system: Annotated[str, Flag("System instruction of the built-in agent.")] = DEFAULT_SYSTEM
    max_new_tokens: Annotated[int, Flag("Longest reply of the built-in agent.", within=(1, 10**6))] = 256
    batch_size: Annotated[int, Flag("Tasks attempted at once.", within=(1, 4096))] = 4

    def __post_init__(self) -> None:
        super().__post_init__()
        valid_text(self.system, "--system")


StoreArgument = Annotated[PathLike, Flag("A guideline store.", is_argument=True)]
_Out = Annotated[PathLike, Flag("The guideline store to create or add to.")]
Hold = Annotated[bool, Flag("Hold new guidelines until `review` approves them.")]
Redact = Annotated[Texts | None, Flag("Also redact what this matches; repeatable.", "REGEX")]


@dataclass(frozen=True, kw_only=True)
class ExtractOptions(FolderOptions, CallOptions, BuildOptions):
    logs: Annotated[Paths, Flag("Log files, folders, - or other guideline stores.", "LOGS...", is_argument=True)] = (
        field(kw_only=False)
    )
    out: _Out
    no_model: Annotated[bool, Flag("Mine errors, corrections and trials with code alone.")] = False
    mine: Annotated[bool, Flag("Mine them beside asking the model.")] = False
    whole_episodes: Annotated[bool, Flag("Show the model all steps, not excerpts.")] = False
    dry_run: Annotated[bool, Flag("Only read the logs, and estimate calls and tokens.")] = False
    outcomes: Annotated[PathLike | None, Flag("A table of outcomes, or a SWE-bench report.")] = None
    held_out: Annotated[PathLike | None, Flag("Ids or texts of tasks never to learn from.")] = None
    review: Annotated[PathLike | None, Flag("The review file. Default: review.yaml in the store.")] = None
    redact: Redact = None
    hold: Hold = False
    prune: Annotated[bool, Flag("Retract stored episodes that are not in these logs.")] = False
    merge: Annotated[
        str | None,
        Flag(
            "words, encoder or model. Default: encoder; with --no-model, words.", choices=("words", "encoder", "model")
        ),
    ] = None
    per_episode: Annotated[int, Flag("Most guidelines that the model writes for an episode.", within=(1, 20))] = 3
    min_guidelines: Annotated[int | None, Flag("Fail if the store would have fewer.")] = None
    min_yield: Annotated[float | None, Flag("Fail if a smaller share of episodes gives one.", within=(0, 1))] = None

    def __post_init__(self) -> None:
        super().__post_init__()
        needing_a_model = {
            "--merge model": self.merge == "model",
            "--min-yield": self.min_yield is not None,
            "--whole-episodes": self.whole_episodes,
        }
        for flag, is_given in needing_a_model.items():
            if is_given and self.no_model:
                raise InputError(f"{flag} cannot go with --no-model")
        require_patterns(self.redact)

    @property
    def target(self) -> Path:
        return Path(self.out)


@dataclass(frozen=True, kw_only=True)
class EvolveOptions(GeneratorOptions, DeliveryOptions, CallOptions, BuildOptions):
    tasks: Annotated[PathLike, Flag("Question records.", is_argument=True)] = field(kw_only=False)
    out: _Out
    epochs: Annotated[int, Flag("Attempts at each task, counting those of earlier runs.", within=(1, 1000))] = 1
    writer: Annotated[ModelName | None, Flag("Model that reflects and curates; at --base-url if given.")] = None
    replays: Annotated[int, Flag("Tasks attempted again to test each change; 0 for none.", within=(0, 100))] = 3
    hold: Hold = False
    redact: Redact = None
    force: bool = False  # not a flag here: an attempt is never made again, and more `epochs` ask for new ones

    def __post_init__(self) -> None:
        super().__post_init__()
        require_patterns(self.redact)

    @property
    def target(self) -> Path:
        return Path(self.out)

    @property
    def writer_models(self) -> ModelSettings:
        return replace(self, model=self.writer or self.model).models


@dataclass(frozen=True, kw_only=True)
class ImportPlaybook(CommonOptions):
    playbook: Annotated[PathLike, Flag("An ACE playbook, or -.", is_argument=True)] = field(kw_only=False)
    out: _Out
    hold: Hold = False
    no_model: Annotated[bool, Flag("Download nothing to find names, and so hold new bullets.")] = False


@dataclass(frozen=True, kw_only=True)
class Calibrate(GeneratorOptions, DeliveryOptions):
    """A delivery option that is given, such as a budget, holds for every setting that is tried."""

    store: StoreArgument = field(kw_only=False)
    input: Annotated[PathLike, Flag("Question records that the store has not learned from.")]
    drop: Annotated[bool, Flag("Also test each guideline, and hold back those that do not help.")] = False


def require_patterns(patterns: Texts | None) -> None:
    for pattern in as_texts(patterns):
        try:
            if re.fullmatch(pattern, ""):
                raise InputError(f"--redact {pattern!r} matches empty text")
        except (re.error, OverflowError, RecursionError) as error:
            raise InputError(f"--redact {pattern!r} is not a regular expression: {error}") from error
