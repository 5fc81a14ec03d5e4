"""Groups of options that several of the guideline method's jobs share."""

from collections.abc import Mapping
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Annotated, Any

from agentmem_compilers.jobs.flags import Flag, Options, valid_text
from agentmem_compilers.jobs.options import CommonOptions
from agentmem_compilers.models.request import DEFAULT_SYSTEM
from agentmem_compilers.models.settings import require_range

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
    floor: Annotated[float | None, Flag("Least cosine of a pick. Default: 0.3.", within=(-1, 1))] = None

    def over(self, defaults: "DeliveryOptions") -> "DeliveryOptions":
        """Return these options, with any that is not given taken from `defaults`."""
        return DeliveryOptions(**_given(defaults) | _given(self))


DEFAULT_DELIVERY = DeliveryOptions(select="cosine", core=2, core_tasks=3, picks=5, floor=0.3)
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
