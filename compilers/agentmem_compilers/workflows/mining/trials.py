"""Attempting tasks, and judging a skill by the held-out tasks that it fixes and breaks."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from agentmem_compilers.metrics import contains_answer
from agentmem_compilers.models.generator import Decoding, TextGenerator, write_cached
from agentmem_compilers.models.request import Contribution, Request, combine
from agentmem_compilers.progress import Progress, Step
from agentmem_compilers.workflows.mining.drafts import AttemptPair, DraftSkill
from agentmem_compilers.workflows.mining.options import MineOptions
from agentmem_stores.errors import InputError
from agentmem_stores.sources.questions import Question


@dataclass(frozen=True)
class Attempt:
    text: str
    passed: bool


@dataclass(frozen=True)
class KeptSkill:
    draft: DraftSkill
    evidence: dict[str, Any]


@dataclass(frozen=True)
class Attempter:
    team: TextGenerator
    system: str
    progress: Progress

    def requests(self, tasks: Sequence[Question], skill: str = "") -> list[Request]:
        """Make the tasks' requests, and refuse a task that does not fit the model's context."""
        requests = [combine(Request.of(task.messages, self.system), [Contribution(skill)]) for task in tasks]
        for task, request in zip(tasks, requests, strict=True):
            try:
                self.team.check(request)
            except InputError as error:
                raise InputError(f"task {task.id}: {error}") from error
        return requests

    def attempt(self, tasks: Sequence[Question], decoding: Decoding, label: str, skill: str = "") -> list[Attempt]:
        """Replies are cached, so a stopped run repeats none."""
        attempts = []
        for task, reply in zip(tasks, write_cached(self.team, self.requests(tasks, skill), decoding), strict=True):
            is_correct = not task.answers or contains_answer(reply.text, task.answers)
            attempts.append(Attempt(reply.text, is_correct and task.is_followed_by(reply.text)))
            if len(attempts) % decoding.batch_size == 0 or len(attempts) == len(tasks):
                self.progress(Step(label, len(attempts), len(tasks)))
        return attempts


def pairs_of(tasks: Sequence[Question], rounds: Sequence[Sequence[Attempt]]) -> list[AttemptPair]:
    """Pair a failed attempt at each task with a solved one. The tasks that failed most often come first.

    A model that always makes one mistake solves nothing, so a task that was never solved is paired with its own
    answer. Those pairs come last, since an answer shows no steps.
    """
    found = []
    for task, attempts in zip(tasks, zip(*rounds, strict=True), strict=True):
        solved, failed = (
            [attempt.text for attempt in attempts if attempt.passed is outcome] for outcome in (True, False)
        )
        passing = solved or [answer for answer in task.answers if task.is_followed_by(answer)]
        if passing and failed:
            found.append((len(solved) or math.inf, AttemptPair(task, min(passing, key=len), failed[0])))
    return [pair for _, pair in sorted(found, key=lambda entry: entry[0])]


def try_drafts(
    attempter: Attempter, drafts: Sequence[DraftSkill], tasks: Sequence[Question], job: MineOptions
) -> tuple[list[KeptSkill], list[dict[str, Any]]]:
    """Keep the drafts that help on the held-out tasks. All are tested on the same tasks, so they share `alpha`."""
    greedy = replace(job.decoding, temperature=0)
    kept, rejected = list[KeptSkill](), list[dict[str, Any]]()
    bare = attempter.attempt(tasks, greedy, "held out, with no skill") if drafts else []
    for number, draft in enumerate(drafts, 1):
        about = draft.record()
        try:
            with_skill = attempter.attempt(
                tasks, greedy, f"held out, draft {number} of {len(drafts)}", draft.instructions
            )
        except InputError as error:
            rejected.append(about | {"reason": f"it does not fit: {error}"})
            continue
        outcomes = [(task.id, was.passed, now.passed) for task, was, now in zip(tasks, bare, with_skill, strict=True)]
        fixed = [id for id, was, now in outcomes if now and not was]
        broken = [id for id, was, now in outcomes if was and not now]
        p_value = min(1.0, len(drafts) * _sign_test(len(fixed), len(broken)))
        before, after = (sum(attempt.passed for attempt in run) for run in (bare, with_skill))
        figures = {"before": before, "after": after, "fixed": len(fixed), "broken": len(broken), "p": p_value}
        if p_value <= job.alpha and len(fixed) > len(broken):
            pairs = [{"question": pair.task.text, "solved": pair.solved, "failed": pair.failed} for pair in draft.pairs]
            outcome = {"held_out": figures | {"tasks": len(tasks)}, "fixed": fixed, "broken": broken}
            kept.append(KeptSkill(draft, about | {"pairs": pairs} | outcome))
        else:
            rejected.append(about | figures | {"reason": "it did not help beyond chance on the held-out tasks"})
    return sorted(kept, key=lambda skill: skill.evidence["held_out"]["p"]), rejected


def _sign_test(fixed: int, broken: int) -> float:
    """Return the probability of this many fixes or more, if a skill were as likely to break a task as to fix it."""
    changed = fixed + broken
    return sum(math.comb(changed, count) for count in range(fixed, changed + 1)) / (1 << changed)
