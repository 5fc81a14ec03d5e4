"""Training a memory that every role of a latent team reads. The teacher is still one agent with the skill as text.

The silent roles run once for each example, and their cache is then held fixed. The rest is like training one agent with
a longer prompt: only the reply runs, and only through the upper layers.
"""

from collections.abc import Sequence
from dataclasses import replace
from itertools import combinations
from statistics import fmean
from typing import Any

import torch
from torch import Tensor

from agentmem_compilers.models.request import Hook
from agentmem_compilers.progress import Progress, Step, silent
from agentmem_compilers.skill.hooks import SkillHooks
from agentmem_compilers.skill.loss import fidelity, joined
from agentmem_compilers.skill.reader import Reader, role_vector
from agentmem_compilers.skill.student import Example, logprobs_of, score
from agentmem_compilers.team.latent import LatentTeam


class Teamwork:
    def __init__(self, team: LatentTeam, reader: Reader, batch_size: int, progress: Progress = silent) -> None:
        self._team, self._reader, self._batch_size, self._progress = team, reader, batch_size, progress
        self._hooks, members = SkillHooks(team.decoder, reader), team.settings.roles.members
        self._names = [role.name for role in members]
        self._roles = torch.stack([role_vector(team.decoder, role.instruction) for role in members])  # [roles, D]

    @torch.no_grad()
    def in_team(self, memory: Tensor, examples: Sequence[Example], label: str = "") -> list[Example]:
        """Prepare the examples as the last role sees them, after the silent roles have read `memory` [S, M]."""
        hooks = [Hook(self._hooks, self._reader.prepare(memory[None], role[None])) for role in self._roles]
        order = sorted(range(len(examples)), key=lambda row: len(examples[row].hidden))
        prepared: dict[int, Example] = {}
        for start in range(0, len(order), 2 * self._batch_size):
            rows = order[start : start + 2 * self._batch_size]
            prepared.update(zip(rows, self._batch_in_team([examples[row] for row in rows], hooks), strict=True))
            self._progress(Step(label, len(prepared), len(order)))
        return [prepared[row] for row in range(len(examples))]

    @torch.no_grad()
    def report(self, solo: Tensor, before: Sequence[Example], memory: Tensor, label: str = "") -> dict[str, Any]:
        """Compare `memory` in the team with `solo`, the memory as it was trained without the team.

        `before` has the held-out examples that `in_team` prepared with `solo`. Every fidelity has the same baseline: a
        last role that reads no skill.
        """
        after = [
            replace(new, base_logprobs=old.base_logprobs)
            for old, new in zip(before, self.in_team(memory, before, label), strict=True)
        ]
        return {
            "roles": self._names,
            "held_out_prompts": len(before),
            "fidelity": self._fidelity(memory, after),
            "fidelity_before": self._fidelity(solo, before),
            "fidelity_without_role": self._fidelity(memory, [replace(e, role=0 * e.role) for e in after]),
            "role_difference": self._role_difference(memory, torch.cat([example.hidden for example in after])),
        }

    def _batch_in_team(self, examples: Sequence[Example], hooks: Sequence[Hook]) -> list[Example]:
        decoder, first_layer = self._team.decoder, self._reader.first_layer
        turns = [
            [replace(prompt, hooks=(hook,)) for prompt in prompts]
            for prompts, hook in zip(self._team.turns([e.teacher_output.request for e in examples]), hooks, strict=True)
        ]
        replies = [example.teacher_output.reply for example in examples]
        cache = self._team.think(turns, max(map(len, replies)))[0]
        answered = [
            replace(prompt, tokens=prompt.tokens + reply[:-1]) for prompt, reply in zip(turns[-1], replies, strict=True)
        ]
        with decoder.recording(first_layer) as entering:
            final = decoder.run(*decoder.embed(answered), cache)  # [B, T, D]
        return [
            Example(
                example.teacher_output,
                cache.past(row, int(cache.mask[row].sum()) - len(reply), first_layer),
                entering[0][row, -len(reply) :].clone(),
                self._roles[-1],
                logprobs_of(decoder.logits(final[row, -len(reply) :]), example.teacher_output.top_tokens),
            )
            for row, (example, reply) in enumerate(zip(examples, replies, strict=True))
        ]

    def _fidelity(self, memory: Tensor, examples: Sequence[Example]) -> float:
        batches = (examples[start : start + self._batch_size] for start in range(0, len(examples), self._batch_size))
        return fidelity(joined([score(self._team.decoder, self._reader, memory, batch) for batch in batches]))

    def _role_difference(self, memory: Tensor, hidden: Tensor) -> float:
        """Return the mean relative distance between what two roles read for the same hidden states [T, D]."""
        layer, states = self._reader.by_layer[min(self._reader.by_layer)], hidden.float()[None]
        reads = [layer(layer.prepare(memory[None], role[None]), states) - states for role in self._roles]
        return fmean(float((first - second).norm() / first.norm()) for first, second in combinations(reads, 2))
