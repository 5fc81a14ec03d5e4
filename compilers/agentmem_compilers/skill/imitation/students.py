"""The two students that can learn from demonstrations: a memory under the reader, and a LoRA."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from typing import Protocol

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from agentmem_compilers.models.llm.decoder import Decoder
from agentmem_compilers.models.llm.kv import BatchCache
from agentmem_compilers.models.request import Request
from agentmem_compilers.models.training.forcing import Forced, reply_states
from agentmem_compilers.models.training.soap import Soap
from agentmem_compilers.progress import Progress
from agentmem_compilers.skill.hooks import SkillHooks
from agentmem_compilers.skill.imitation.frozen import FrozenTurn, freeze
from agentmem_compilers.skill.imitation.targets import Target, Thread, targets_of
from agentmem_compilers.skill.lora import Lora
from agentmem_compilers.skill.reader import Reader
from agentmem_stores.skill_file import dequantize, quantize


class Student(Protocol):
    @property
    def module(self) -> nn.Module:
        """The module whose parameters are trained."""

    def optimizer(self, learning_rate: float) -> torch.optim.Optimizer:
        """Make the module trainable, and return its optimizer."""

    def rows(self, threads: Sequence[Thread]) -> list[Thread]:
        """Split the threads into the rows that batches are made of."""

    def cost(self, row: Thread) -> tuple[str, int]:
        """Return the row's group and its length. A batch takes rows of one group and of similar lengths."""

    def prepare(self, rows: Sequence[Thread], label: str, progress: Progress) -> None:
        """Compute what training cannot change about these rows."""

    def states(self, rows: Sequence[Thread]) -> list[Tensor]:
        """Return, for each target of each row, the final hidden states [T, D] that predict its tokens."""

    def round_as_stored(self) -> None:
        """Round the weights, so that they are measured exactly as the file will hold them."""

    def request_with_skill(self, target: Target) -> Request:
        """Return the target's request with the skill attached, for generating a reply."""


class MemoryStudent:
    """A step runs only the upper layers, and only on replies. Students that differ in slots may share `frozen`."""

    def __init__(self, decoder: Decoder, reader: Reader, memory: Tensor, frozen: dict[Target, FrozenTurn]) -> None:
        self._decoder, self._reader, self._frozen = decoder, reader, frozen
        self.module = nn.ParameterList([memory.clone().to(decoder.device)])

    @cached_property
    def _hooks(self) -> SkillHooks:
        return SkillHooks(self._decoder, self._reader)

    def __getstate__(self) -> dict[str, object]:
        """The hooks are not pickled; each process makes them again."""
        return {name: value for name, value in vars(self).items() if name != "_hooks"}

    @property
    def memory(self) -> Tensor:
        """The memory [S, M] that is being trained."""
        memory: Tensor = self.module[0]
        return memory

    def optimizer(self, learning_rate: float) -> torch.optim.Optimizer:
        return Soap(self.module.requires_grad_(True).parameters(), learning_rate)

    def rows(self, threads: Sequence[Thread]) -> list[Thread]:
        return [Thread([target]) for thread in threads for target in thread.targets]

    def cost(self, row: Thread) -> tuple[str, int]:
        return "", len(row.targets[0].tokens)

    def prepare(self, rows: Sequence[Thread], label: str, progress: Progress) -> None:
        if new := [thread for thread in rows if thread.targets[-1] not in self._frozen]:
            self._frozen |= freeze(self._decoder, self._reader.first_layer, new, label, progress)

    def states(self, rows: Sequence[Thread]) -> list[Tensor]:
        decoder, reader, targets = self._decoder, self._reader, targets_of(rows)
        turns = [self._frozen[target] for target in targets]
        hidden = pad_sequence([turn.hidden for turn in turns], batch_first=True)  # [B, T, D]
        _, mask = decoder.pad([target.tokens for target in targets], "right")
        cache = BatchCache([turn.past for turn in turns], decoder.device, reserve=_columns(targets))
        with decoder.editing(reader.edits(reader.prepare(self.memory[None], torch.stack([t.role for t in turns])))):
            return list(decoder.run_from(reader.first_layer, hidden, mask, cache))

    @torch.no_grad()
    def round_as_stored(self) -> None:
        self.memory.copy_(torch.tensor(dequantize(*quantize(self.memory.detach().cpu().numpy()))))

    def request_with_skill(self, target: Target) -> Request:
        return replace(target.request, hooks=(self._hooks.hook(self.memory.detach().cpu().numpy(), target.role),))


class LoraStudent:
    """A step runs the whole model on whole conversations, each of which teaches all its turns at once."""

    def __init__(self, decoder: Decoder, lora: Lora) -> None:
        self._decoder, self.module = decoder, lora

    def optimizer(self, learning_rate: float) -> torch.optim.Optimizer:
        return torch.optim.Adam(self.module.requires_grad_(True).parameters(), learning_rate, betas=(0.9, 0.95))

    def rows(self, threads: Sequence[Thread]) -> list[Thread]:
        return list(threads)

    def cost(self, row: Thread) -> tuple[str, int]:
        return row.targets[0].request.system, len(row.prompt.tokens)

    def prepare(self, rows: Sequence[Thread], label: str, progress: Progress) -> None:
        pass

    def states(self, rows: Sequence[Thread]) -> list[Tensor]:
        starts = [len(row.targets[0].prompt.tokens) for row in rows]
        wholes = [row.targets[-1].prompt.tokens + row.targets[-1].tokens for row in rows]
        forced = [Forced(whole[:start], whole[start:]) for whole, start in zip(wholes, starts, strict=True)]
        with self.module.applied():
            by_row = reply_states(self._decoder, forced)[0].split([len(row.reply) for row in forced])
        return [
            states[len(target.prompt.tokens) - start :]
            for row, states, start in zip(rows, by_row, starts, strict=True)
            for target in row.targets
        ]

    @torch.no_grad()
    def round_as_stored(self) -> None:
        for matrix in self.module.parameters():
            matrix.copy_(matrix.half())

    def request_with_skill(self, target: Target) -> Request:
        return replace(target.request, weights=self.module)


def _columns(targets: Sequence[Target]) -> int:
    return max(len(target.prompt.tokens) for target in targets) + max(len(target.tokens) for target in targets)
