"""Training an agent's weights: brief trials of what is left to choose, and then the best of them in full."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from statistics import fmean
from typing import Any

from agentmem_compilers.progress import Note
from agentmem_compilers.skill.inputs import SkillInputs
from agentmem_compilers.skill.options import AgentRecipe
from agentmem_compilers.skill.training.fit import Lesson, SkillTrainer
from agentmem_compilers.skill.training.imitation import Imitation
from agentmem_compilers.skill.training.sizes import Size, SkillWeights
from agentmem_compilers.skill.training.targets import TargetMaker, Thread
from agentmem_stores.hashing import content_hash

MORE_BYTES = 10
"""A trial with this many times the bytes says what they would buy."""

TRIAL_TURNS = 32  # of those held out, on which trials are compared
_TRIAL_SHARE = 0.07  # of the steps
_FEWEST_TRIAL_STEPS = 10  # after fewer, the loss mostly shows how far the first steps overshot
_CLEAR_GAIN = 0.05  # of the loss; more text must gain this much to stay
_MADE_SHARE = 0.1
_MOST_REPEATS = 3
_MADE_SHARE_OF_OPENINGS = 0.03


@dataclass(frozen=True)
class Schedule:
    """`threads` are an epoch. A trial takes the first `trial_steps` of the `steps`; with none, there are no trials."""

    threads: list[Thread]
    steps: int
    trial_steps: int
    tokens_a_step: float


def schedule_of(logged: Sequence[Thread], made: Sequence[Thread], maker: TargetMaker, recipe: AgentRecipe) -> Schedule:
    """Made cases are repeated among long logs, or a run of under one epoch would hardly see them."""
    repeats = round(_MADE_SHARE * sum(len(thread.turns) for thread in logged) / max(1, len(made)))
    threads = [*logged, *_outweighed(list(made) * min(max(1, repeats), _MOST_REPEATS), logged)]
    batches = Imitation(threads, maker, recipe.batch_size, recipe.seed).steps_an_epoch
    tokens = len(maker.decoder.chat.prefix(maker.text)) + sum(thread.tokens for thread in threads) / batches
    steps = recipe.steps_for(batches, tokens)
    trial_steps = round(_TRIAL_SHARE * steps)
    return Schedule(threads, steps, trial_steps if trial_steps >= _FEWEST_TRIAL_STEPS else 0, tokens)


def _outweighed(made: Sequence[Thread], logged: Sequence[Thread]) -> list[Thread]:
    """Lower the weight of the made cases' words where they open a conversation, as few logged turns do.

    A teacher declines every request in the same words, and logs answer in many. So even a minority of such cases
    makes declining the likeliest way to start, and greedy decoding then refuses proper requests.
    """

    def opens(thread: Thread) -> bool:
        return len(thread.turns[0].turns) == 1

    wording = min(1.0, _MADE_SHARE_OF_OPENINGS * len(logged) / max(1, sum(map(opens, made))))
    return [replace(thread, wording=wording) if opens(thread) else thread for thread in made]


@dataclass(frozen=True)
class BriefTrial:
    maker: TargetMaker
    weights: SkillWeights
    loss: float


@dataclass(frozen=True)
class AgentTraining:
    """`key` is a hash of the schedule's threads."""

    trainer: SkillTrainer
    inputs: SkillInputs
    recipe: AgentRecipe
    schedule: Schedule
    key: str

    def continued(self, maker: TargetMaker, start: SkillWeights) -> SkillWeights:
        return self._train(maker, start, self.schedule.steps, "training on new logs", is_continued=True)

    def from_scratch(
        self, makers: Sequence[TargetMaker], size: Size, larger: Size | None, held_out: Sequence[Thread]
    ) -> tuple[TargetMaker, SkillWeights, dict[str, Any]]:
        """Return the best of the `makers`, which come in order of their length, its weights, and the trials' report.

        A trial of the `larger` size is only reported.
        """
        schedule, stage = self.schedule, f"training a {size}" if size.values else f"training {size}"
        if not schedule.trial_steps or (len(makers) == 1 and larger is None):
            start = SkillWeights.initial(makers[-1].decoder, size, self.recipe.seed)
            return makers[-1], self._train(makers[-1], start, schedule.steps, stage), {}
        trials = [self._trial(maker, size, held_out) for maker in makers]
        lowest = min(trial.loss for trial in trials)
        best = next(trial for trial in trials if (1 - _CLEAR_GAIN) * trial.loss <= lowest)
        report: dict[str, Any] = {"trials": [self._row(trial, makers) for trial in trials]}
        if larger:
            gain = 1 - self._trial(best.maker, larger, held_out).loss / (best.loss or 1)
            report["more_bytes"] = {"bytes": MORE_BYTES * self.inputs.job.max_bytes, "loss_removed": round(gain, 3)}
        return best.maker, self._train(best.maker, best.weights, schedule.steps - schedule.trial_steps, stage), report

    def _trial(self, maker: TargetMaker, size: Size, held_out: Sequence[Thread]) -> BriefTrial:
        recipe, steps = self.recipe, self.schedule.trial_steps
        start = SkillWeights.initial(maker.decoder, size, recipe.seed)
        weights = self._train(maker, start, steps, "a brief trial", is_trial=True)
        sample, turns = [], 0
        for thread in held_out:
            sample += [thread] if turns < TRIAL_TURNS else []
            turns += len(thread.turns)
        loss = fmean(Imitation(sample, maker, recipe.batch_size, 0).losses(self.trainer.student(weights)))
        tokens = len(maker.decoder.chat.encode_text(maker.text))
        outcome = f"{size} beside {tokens:,} tokens of text: a loss of {loss:.2f} after {steps} steps"
        self.trainer.runtime.progress(Note(f"{self.inputs.name}: {outcome}"))
        return BriefTrial(maker, weights, loss)

    def _row(self, trial: BriefTrial, makers: Sequence[TargetMaker]) -> dict[str, Any]:
        signatures = self.inputs.job.signatures or trial.maker is not makers[0]
        return {"signatures": signatures, "steps": self.schedule.trial_steps, "loss": round(trial.loss, 3)}

    def _train(
        self,
        maker: TargetMaker,
        start: SkillWeights,
        steps: int,
        stage: str,
        *,
        is_trial: bool = False,
        is_continued: bool = False,
    ) -> SkillWeights:
        """Trials have batches of their own, so that the winner does not go on with those that it has seen."""
        recipe = self.recipe
        objective = Imitation(self.schedule.threads, maker, recipe.batch_size, recipe.seed + is_trial)
        lesson = Lesson(self.inputs.name, content_hash(self.key, maker.text), start, [objective])
        return self.trainer.train([lesson], recipe, steps, stage, is_continued=is_continued)[0]
