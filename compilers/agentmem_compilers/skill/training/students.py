"""The student is the model with a skill's weights and without its text. Any objective can train any student."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Protocol, TypeVar

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from agentmem_compilers.models.llm.decoder import Decoder, Prompt
from agentmem_compilers.models.llm.kv import BatchCache, Past, truncated
from agentmem_compilers.models.request import Request
from agentmem_compilers.models.training.forcing import Forced, reply_states
from agentmem_compilers.progress import Progress, Step
from agentmem_compilers.skill.model.lora import Lora
from agentmem_compilers.skill.model.reader import Reader, SkillHooks, role_vector
from agentmem_compilers.skill.training.sizes import SkillWeights
from agentmem_stores.artifact import Array

_FREEZING_BATCH_TOKENS = 1024


@dataclass(frozen=True)
class FrozenStates:
    """What a memory cannot change about a turn, and so is computed once. T counts reply tokens."""

    past: Past  # the KV cache of the prompt without its last token
    hidden: Tensor  # [T, D], entering the first reader layer
    role: Tensor  # [D]


@dataclass(eq=False)
class ForcedTurn:
    """A request, and the `tokens` of the reply that the student is scored on.

    `role` is the system instruction without any of the skill's text, which is what the reader is given.
    """

    request: Request
    role: str
    prompt: Prompt
    tokens: list[int]
    frozen: FrozenStates | None = field(default=None, kw_only=True)

    @property
    def inputs(self) -> list[int]:
        """The tokens that the model reads to predict the whole reply."""
        return self.prompt.tokens + self.tokens[:-1]


T = TypeVar("T", bound=ForcedTurn)
Thread = Sequence[T]
"""Turns of one conversation that one forward pass covers, since each turn's `inputs` are a prefix of the next's."""


def turns_of(threads: Sequence[Thread[T]]) -> list[T]:
    return [turn for thread in threads for turn in thread]


class Student(Protocol):
    @property
    def decoder(self) -> Decoder: ...

    @property
    def module(self) -> nn.Module:
        """The module whose parameters are trained."""

    def weights(self) -> SkillWeights:
        """Return the module's weights as they are now."""

    def rows(self, threads: Sequence[Thread[T]]) -> list[Thread[T]]:
        """Split the threads into the rows that batches are made of."""

    def cost(self, row: Thread[ForcedTurn]) -> tuple[str, int]:
        """Return the row's group and its length. A batch takes rows of one group and of similar lengths."""

    def prepare(self, threads: Sequence[Thread[ForcedTurn]], label: str, progress: Progress) -> None:
        """Compute what training cannot change about these threads, unless they have it."""

    def states(self, rows: Sequence[Thread[ForcedTurn]]) -> list[Tensor]:
        """Return, for each turn of each row, the final hidden states [T, D] that predict its tokens."""

    def request_with_skill(self, turn: ForcedTurn) -> Request:
        """Return the turn's request with the skill attached, for generating a reply."""


class SlotStudent:
    """A memory under the reader. A step runs only the upper layers, and only on replies."""

    def __init__(self, decoder: Decoder, reader: Reader, memory: Array) -> None:
        self.decoder, self.reader = decoder, reader
        self.module = nn.ParameterList([torch.tensor(memory, device=decoder.device)]).requires_grad_(False)

    @property
    def memory(self) -> Tensor:
        memory: Tensor = self.module[0]  # [S, M]
        return memory

    @cached_property
    def hooks(self) -> SkillHooks:
        """Hooks cannot be sent to other processes, so a student that is only trained makes none."""
        return SkillHooks(self.decoder, self.reader)

    def weights(self) -> SkillWeights:
        return SkillWeights(self.memory.detach().cpu().numpy().copy())

    def rows(self, threads: Sequence[Thread[T]]) -> list[Thread[T]]:
        return [[turn] for turn in turns_of(threads)]

    def cost(self, row: Thread[ForcedTurn]) -> tuple[str, int]:
        return "", len(row[0].tokens)

    @torch.no_grad()
    def prepare(self, threads: Sequence[Thread[ForcedTurn]], label: str, progress: Progress) -> None:
        if not (threads := [thread for thread in threads if thread[-1].frozen is None]):
            return
        roles = {role: role_vector(self.decoder, role) for role in {thread[0].role for thread in threads}}
        done, total = 0, len(turns_of(threads))
        progress(Step(label, done, total))
        for batch in _of_similar_length(threads):
            self._freeze(batch, roles)
            done += len(turns_of(batch))
            progress(Step(label, done, total))

    def states(self, rows: Sequence[Thread[ForcedTurn]]) -> list[Tensor]:
        decoder, reader, turns = self.decoder, self.reader, turns_of(rows)
        frozen = [turn.frozen for turn in turns if turn.frozen]
        hidden = pad_sequence([states.hidden for states in frozen], batch_first=True)  # [B, T, D]
        _, mask = decoder.pad([turn.tokens for turn in turns], "right")
        columns = max(len(turn.prompt.tokens) for turn in turns) + hidden.shape[1]
        cache = BatchCache([states.past for states in frozen], decoder.device, reserve=columns)
        projected = reader.prepare(self.memory[None], torch.stack([states.role for states in frozen]))
        with decoder.editing(reader.edits(projected)):
            final = decoder.run_from(reader.first_layer, hidden, mask, cache)  # [B, T, D]
        return [row[: len(turn.tokens)] for row, turn in zip(final, turns, strict=True)]

    def request_with_skill(self, turn: ForcedTurn) -> Request:
        return replace(turn.request, hooks=(self.hooks.hook(self.weights().memory, turn.role),))

    def _freeze(self, threads: Sequence[Thread[ForcedTurn]], roles: dict[str, Tensor]) -> None:
        """A thread runs once, and its turns share views of one cache. Its last reply needs only the lower layers."""
        decoder, first_layer, lasts = self.decoder, self.reader.first_layer, [thread[-1] for thread in threads]
        with decoder.recording(first_layer) as entering:
            _, cache = decoder.prefill([last.prompt for last in lasts])
        pasts = [cache.past(row, len(last.prompt.tokens) - 1, first_layer) for row, last in enumerate(lasts)]
        tokens, mask = decoder.pad([last.tokens for last in lasts], "right")
        hidden = torch.cat([entering[0], decoder.run_until(first_layer, decoder.embeddings(tokens), mask, cache)], 1)
        for row, thread in enumerate(threads):
            first_column = entering[0].shape[1] - len(lasts[row].prompt.tokens)  # prompts are right-aligned
            for turn in thread:
                context = len(turn.prompt.tokens) - 1
                states = hidden[row, first_column + context :][: len(turn.tokens)].clone()
                turn.frozen = FrozenStates(truncated(pasts[row], context), states, roles[turn.role])


class LoraStudent:
    """A step runs the whole model on whole threads, each of which teaches all its turns at once."""

    def __init__(self, decoder: Decoder, weights: SkillWeights) -> None:
        self.decoder, self.module = decoder, Lora(decoder, weights.lora)

    def weights(self) -> SkillWeights:
        return replace(SkillWeights.empty(0), lora=self.module.export())

    def rows(self, threads: Sequence[Thread[T]]) -> list[Thread[T]]:
        return list(threads)

    def cost(self, row: Thread[ForcedTurn]) -> tuple[str, int]:
        return row[0].request.system, len(row[-1].inputs)

    def prepare(self, threads: Sequence[Thread[ForcedTurn]], label: str, progress: Progress) -> None:
        """A LoRA changes every layer, so nothing can be computed ahead."""

    def states(self, rows: Sequence[Thread[ForcedTurn]]) -> list[Tensor]:
        starts = [len(row[0].prompt.tokens) for row in rows]
        wholes = [row[-1].prompt.tokens + row[-1].tokens for row in rows]
        forced = [Forced(whole[:start], whole[start:]) for whole, start in zip(wholes, starts, strict=True)]
        with self.module.applied():
            by_row = reply_states(self.decoder, forced)[0].split([len(row.reply) for row in forced])
        return [
            states[len(turn.prompt.tokens) - start :][: len(turn.tokens)]
            for row, states, start in zip(rows, by_row, starts, strict=True)
            for turn in row
        ]

    def request_with_skill(self, turn: ForcedTurn) -> Request:
        return replace(turn.request, weights=self.module)


def student_of(decoder: Decoder, reader: Reader, weights: SkillWeights) -> Student:
    return LoraStudent(decoder, weights) if weights.lora else SlotStudent(decoder, reader, weights.memory)


def _of_similar_length(threads: Sequence[Thread[T]]) -> list[list[Thread[T]]]:
    """Group threads into batches, so that little is spent on padding."""

    def length(thread: Thread[T]) -> int:
        return len(thread[-1].inputs) - thread[-1].prompt.shared

    batches: list[list[Thread[T]]] = []
    for thread in sorted(threads, key=length):
        if not batches or (len(batches[-1]) + 1) * length(thread) > _FREEZING_BATCH_TOKENS:
            batches.append([])
        batches[-1].append(thread)
    return batches
