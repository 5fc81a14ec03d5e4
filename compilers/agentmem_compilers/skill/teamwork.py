"""A memory read by every role of a latent team. The teacher is still one agent with the skill as text."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import combinations
from statistics import fmean
from typing import Any

import torch
from torch import Tensor

from agentmem_compilers.models.memory import Hook
from agentmem_compilers.skill.hooks import SkillHooks
from agentmem_compilers.skill.loss import Scores, fidelity, joined
from agentmem_compilers.skill.reader import Reader, role_vector
from agentmem_compilers.skill.student import Example, scores_of
from agentmem_compilers.team.latent import LatentTeam


class Teamwork:
    def __init__(self, team: LatentTeam, reader: Reader, batch_size: int) -> None:
        self._team, self._reader, self._batch_size = team, reader, batch_size
        self._hooks, members = SkillHooks(team.decoder, reader), team.settings.roles.members
        self._names = [role.name for role in members]
        self._roles = torch.stack([role_vector(team.decoder, role.instruction) for role in members])  # [roles, D]

    def __reduce__(self) -> tuple[Any, ...]:
        return Teamwork, (self._team, self._reader, self._batch_size)

    def score(self, memory: Tensor, examples: Sequence[Example], *, with_roles: bool = True) -> Scores:
        """The teacher's replies as the last role would write them, after all roles have read `memory` [S, M]."""
        readings = [self._reader.prepare(memory[None], role[None]) for role in self._roles * with_roles]
        turns = [
            [replace(prompt, hooks=(Hook(self._hooks, reading),)) for prompt in prompts]
            for prompts, reading in zip(self._team.turns([e.lesson.request for e in examples]), readings, strict=True)
        ]
        replies, edits = [e.lesson.reply for e in examples], [self._reader.edits(reading) for reading in readings]
        return scores_of(self._team.decoder, self._team.reply_states(turns, replies, edits), examples)

    @torch.no_grad()
    def report(self, solo: Tensor, memory: Tensor, held_out: Sequence[Example]) -> dict[str, Any]:
        """`solo` is the memory before it was trained through the team. Fidelity is measured from the bare team."""
        batches = [held_out[start : start + self._batch_size] for start in range(0, len(held_out), self._batch_size)]
        bare = joined([self.score(torch.zeros_like(memory), batch) for batch in batches]).student

        def measured(own: Tensor, with_roles: bool = True) -> float:
            scores = joined([self.score(own, batch, with_roles=with_roles) for batch in batches])
            return fidelity(replace(scores, base=bare))

        return {
            "roles": self._names,
            "fidelity": measured(memory),
            "fidelity_before": measured(solo),
            "fidelity_without_role": measured(memory, with_roles=False),
            "role_difference": self._role_difference(memory, torch.cat([example.hidden for example in held_out])),
        }

    def _role_difference(self, memory: Tensor, hidden: Tensor) -> float:
        """How far apart two roles' reads are for the same hidden states [T, D], as a share of a read's length."""
        layer, states = self._reader.by_layer[self._reader.first_layer], hidden.float()[None]
        reads = [layer(layer.prepare(memory[None], role[None]), states) - states for role in self._roles]
        return fmean(float((one - other).norm() / one.norm()) for one, other in combinations(reads, 2))
