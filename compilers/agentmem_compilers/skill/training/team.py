"""Training a memory that every role of a latent team reads. The teacher is still one agent with the skill as text.

The silent roles run once for each example, and their cache is then held fixed. The rest is like training one agent with
a longer prompt: only the reply runs, and only through the upper layers.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch

from agentmem_compilers.models.request import Hook
from agentmem_compilers.progress import Progress, Step, silent
from agentmem_compilers.skill.model.reader import Reader, role_vector
from agentmem_compilers.skill.training.distillation import (
    TeacherTurn,
    fidelity,
    logprobs_of,
    score_in_batches,
    with_base_of,
)
from agentmem_compilers.skill.training.fit import SkillTrainer
from agentmem_compilers.skill.training.sizes import SkillWeights
from agentmem_compilers.skill.training.students import FrozenStates, SlotStudent
from agentmem_compilers.skill.training.text_course import TextCourse
from agentmem_compilers.team.latent import LatentTeam
from agentmem_stores.artifact import Array


class TeamStudent(SlotStudent):
    """A memory that the last role of a team answers with, after the silent roles have read it too."""

    def __init__(self, team: LatentTeam, reader: Reader, memory: Array) -> None:
        super().__init__(team.decoder, reader, memory)
        self._team = team
        self._roles = [role_vector(team.decoder, role.instruction) for role in team.settings.roles.members]  # each [D]

    @torch.no_grad()
    def in_team(
        self, examples: Sequence[TeacherTurn], batch_size: int, label: str = "", progress: Progress = silent
    ) -> list[TeacherTurn]:
        """Return the examples as the last role sees them."""
        hooks = [Hook(self.hooks, self.reader.prepare(self.memory[None], role[None])) for role in self._roles]
        by_length = sorted(examples, key=lambda example: len(example.tokens))
        prepared: dict[TeacherTurn, TeacherTurn] = {}
        for start in range(0, len(examples), batch_size):
            batch = by_length[start : start + batch_size]
            prepared.update(zip(batch, self._batch_in_team(batch, hooks), strict=True))
            progress(Step(label, len(prepared), len(examples)))
        return [prepared[example] for example in examples]

    def _batch_in_team(self, examples: Sequence[TeacherTurn], hooks: Sequence[Hook]) -> list[TeacherTurn]:
        decoder, first_layer = self.decoder, self.reader.first_layer
        turns = [
            [replace(prompt, hooks=(hook,)) for prompt in prompts]
            for prompts, hook in zip(self._team.turns([example.request for example in examples]), hooks, strict=True)
        ]
        cache = self._team.think(turns, max(len(example.tokens) for example in examples))[0]
        answered = [
            replace(prompt, tokens=prompt.tokens + example.tokens[:-1])
            for prompt, example in zip(turns[-1], examples, strict=True)
        ]
        with decoder.recording(first_layer) as entering:
            final = decoder.run(*decoder.embed(answered), cache)  # [B, T, D]
        prepared = []
        for row, example in enumerate(examples):
            length = len(example.tokens)
            past = cache.past(row, int(cache.mask[row].sum()) - length, first_layer)
            frozen = FrozenStates(past, entering[0][row, -length:].clone(), self._roles[-1])
            base = logprobs_of(decoder.logits(final[row, -length:]), example.teacher_output.top_tokens)
            prepared.append(replace(example, frozen=frozen, base_logprobs=base))
        return prepared


def train_through_team(
    trainer: SkillTrainer,
    team: LatentTeam,
    courses: Sequence[TextCourse],
    solos: Sequence[SkillWeights],
    train_reader: bool,
) -> list[SkillWeights]:
    """Continue training each memory on its examples both in the team and alone, so that it works in both."""
    progress, job, recipe = trainer.runtime.progress, courses[0].inputs.job, courses[0].recipe
    steps = job.team_steps or recipe.continued_steps
    lessons, held_out, rows = [], [], 2 * recipe.batch_size
    for course, solo in zip(courses, solos, strict=True):
        student, label = TeamStudent(team, trainer.reader, solo.memory), f"{course.inputs.name}: the team's"
        alone = course.training[: max(1, steps * recipe.batch_size // 2)]
        in_team = student.in_team(alone, rows, f"{label} training prompts", progress)
        lessons.append(course.lesson(solo, [*in_team, *alone]))
        held_out.append(student.in_team(course.held_out, rows, f"{label} held-out prompts", progress))
    trained = trainer.train(
        lessons, recipe, steps, "training in the team", is_continued=True, train_reader=train_reader
    )
    guarded, may_keep = [], job.form != "compiled"
    for course, solo, weights, before in zip(courses, solos, trained, held_out, strict=True):
        guarded.append(course.guard_values(weights, course.value_reports(weights)) if may_keep else weights)
        course.report["team"] = _comparison(trainer, team, course, solo, weights.as_stored(), before)
    return guarded


def _comparison(
    trainer: SkillTrainer,
    team: LatentTeam,
    course: TextCourse,
    solo: SkillWeights,
    weights: SkillWeights,
    before: Sequence[TeacherTurn],
) -> dict[str, Any]:
    """Compare `weights` in the team with `solo`, which was trained without it.

    `before` has the held-out examples as the team prepared them with `solo`. Every fidelity has the same baseline: a
    last role that reads no skill.
    """
    student, solo_student = (TeamStudent(team, trainer.reader, each.memory) for each in (weights, solo))
    size, label = course.recipe.batch_size, f"{course.inputs.name}: measuring in the team"
    after = with_base_of(before, student.in_team(before, 2 * size, label, trainer.runtime.progress))
    return {
        "roles": [role.name for role in team.settings.roles.members],
        "held_out_prompts": len(before),
        "fidelity": fidelity(score_in_batches(student, after, size)),
        "fidelity_before": fidelity(score_in_batches(solo_student, before, size)),
    }
