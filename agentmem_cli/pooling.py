"""The flags of commands that call a pool of models."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

from agentmem_cli.inputs import read_input
from agentmem_cli.options import Common, flag
from agentmem_compilers.progress import Progress
from agentmem_compilers.romem.settings import PoolSettings
from agentmem_stores.errors import InputError
from agentmem_stores.sources.kinds import POOL_MODEL, PoolModel


@dataclass(frozen=True)
class Pooling:
    pool: Annotated[Path | None, flag("--pool", "The models that write and read, in YAML.")] = None
    pool_memory: Annotated[float, flag("--pool-memory", "GiB for local models' weights.")] = PoolSettings.memory
    answer_tokens: Annotated[int, flag("--answer-tokens", "Longest reply of a pool model.")] = (
        PoolSettings.answer_tokens
    )
    max_calls: Annotated[int | None, flag("--max-calls", "Stop after this many calls to the pool; exit 5.")] = None

    def members(self, common: Common, progress: Progress) -> list[PoolModel]:
        if not self.pool:
            raise InputError("--pool is needed: a YAML file that lists `models`, each with an `id`")
        return read_input(self.pool, POOL_MODEL, common, progress).items

    def settings(self, batch_size: int) -> PoolSettings:
        folder = self.pool.parent if self.pool else Path()
        return PoolSettings(self.pool_memory, batch_size, self.answer_tokens, self.max_calls, folder)
