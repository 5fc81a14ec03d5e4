"""A skill's weights, and the sizes that they may take within a number of bytes."""

from dataclasses import dataclass, replace

import numpy as np
import torch

from agentmem_compilers.models.llm.decoder import Decoder
from agentmem_compilers.skill.model.lora import Shapes, entries_of, new_tied
from agentmem_compilers.skill.options import MAX_BYTES, CompileOptions
from agentmem_stores.artifact import Array
from agentmem_stores.errors import InputError
from agentmem_stores.hashing import content_hash
from agentmem_stores.skill_file import MEMORY_WIDTH, SLOTS, TiedWeights, dequantize, quantize

_START_SCALE = 0.5
_MANIFEST_BYTES = 1_300
_RANK = 4
_HIGHEST_RANK = 8


@dataclass(frozen=True)
class Size:
    """A memory of so many `slots`, or else a LoRA of this `rank` that is tied to so many `values`."""

    slots: int = 0
    values: int = 0
    rank: int = _RANK

    def __str__(self) -> str:
        return f"tied LoRA of {self.values:,} values" if self.values else f"{self.slots} slots"


@dataclass(frozen=True)
class SkillWeights:
    """What training makes: a memory, or else a `tied` LoRA beside a memory of no slots."""

    memory: Array  # [S, M]
    tied: TiedWeights | None = None

    @classmethod
    def initial(cls, decoder: Decoder, size: Size, seed: int) -> "SkillWeights":
        memory = _START_SCALE * torch.randn(size.slots, MEMORY_WIDTH, generator=torch.Generator().manual_seed(seed))
        return cls(memory.numpy(), new_tied(decoder, size.values, size.rank, seed) if size.values else None)

    @classmethod
    def empty(cls, slots: int = 1) -> "SkillWeights":
        """A memory of zeros, which changes no reply."""
        return cls(np.zeros((slots, MEMORY_WIDTH), np.float32))

    @property
    def size(self) -> Size:
        return Size(values=len(self.tied.levels), rank=self.tied.rank) if self.tied else Size(len(self.memory))

    @property
    def is_empty(self) -> bool:
        return not (self.tied or self.memory.any())

    @property
    def digest(self) -> str:
        return content_hash(self.memory.tobytes(), self.tied.vector.tobytes() if self.tied else b"")

    def as_stored(self) -> "SkillWeights":
        """Round the memory, so that it is measured exactly as the file will hold it. Tied weights already are."""
        return replace(self, memory=dequantize(*quantize(self.memory)))


def sizes_for(job: CompileOptions, key_width: int, shapes: Shapes, *, is_agent: bool) -> list[Size]:
    """List the sizes that a build trains, smallest first.

    An agent is a LoRA, which learns far more in the same bytes. Any other skill is a memory, since those share a batch,
    unless more room has been given and a LoRA then does better.
    """
    memory = Size(min(SLOTS, _room(job.max_bytes, key_width) // (MEMORY_WIDTH + 2)))
    if job.needs_lora and not shapes:
        raise InputError("this model has no linear layers for a LoRA; drop --form lora")
    if job.slots or not shapes:
        return [memory]
    lora = tied_size(job.max_bytes, key_width, shapes)
    if is_agent or job.needs_lora:
        return [lora]
    return [memory, lora] if job.max_bytes > MAX_BYTES else [memory]


def tied_size(max_bytes: int, key_width: int, shapes: Shapes) -> Size:
    """The largest tied LoRA that fits. At most, every entry has a value of its own."""
    values = 2 * _room(max_bytes, key_width)
    rank = _RANK if values <= entries_of(shapes, _RANK) else _HIGHEST_RANK
    return Size(values=min(values, entries_of(shapes, rank)), rank=rank)


def _room(max_bytes: int, key_width: int) -> int:
    return max_bytes - _MANIFEST_BYTES - 2 * key_width
