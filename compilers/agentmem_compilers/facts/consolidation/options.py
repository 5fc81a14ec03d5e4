"""The options of `consolidate`."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated

from agentmem_compilers.jobs.build import BuildOptions
from agentmem_compilers.jobs.flags import Flag, PathLike
from agentmem_stores.errors import InputError


@dataclass(frozen=True, kw_only=True)
class ConsolidateOptions(BuildOptions):
    store: Annotated[PathLike, Flag("A fact store.", is_argument=True)] = field(kw_only=False)
    general: Annotated[PathLike | None, Flag("Prompts that a round must not harm. Default: our own.")] = None
    max_harm: Annotated[float, Flag("Fail past this KL on them, in nats a token.", within=(0, 1000))] = 0.15
    max_spill: Annotated[
        float, Flag("Fail if answers surely spill into a larger share of other questions.", within=(0, 1))
    ] = 0.03
    epochs: Annotated[int, Flag("Passes over the facts.", within=(1, 1000))] = 3
    min_steps: Annotated[int, Flag("A few facts get more passes, up to this.", within=(1, 10**6))] = 40
    learning_rate: Annotated[float, Flag("Peak rate.", within=(1e-7, 1))] = 1e-3
    rank: Annotated[int, Flag("Of a new adapter; later rounds keep it.", within=(1, 512))] = 16
    batch_size: Annotated[int, Flag("Examples a step; lower it if memory runs out.", within=(1, 4096))] = 16

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.models.base_url:
            raise InputError("consolidation trains a local model; drop --base-url")

    @property
    def target(self) -> Path:
        return Path(self.store)
