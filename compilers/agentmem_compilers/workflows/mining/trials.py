"""Attempting tasks, and judging a skill by the held-out tasks that it fixes and breaks."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from agentmem_compilers.metrics import contains_answer
from agentmem_compilers.models.generator import Decoding, TextGenerator, write_cached
from agentmem_compilers.models.request import Contribution, Request, combine
from agentmem_compilers.progress import Progress, Step
from agentmem_stores.errors import InputError
from agentmem_stores.sources.questions import Question


@dataclass(frozen=True)
class Attempt:
    text: str
    passed: bool


@dataclass(frozen=True)
class AttemptPair:
    task: Question
    solved: str
    failed: str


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
    """Pair up the attempts at each task that was both solved and failed.

    The tasks that failed most often come first, since they teach the most.
    """
    found = []
    for task, attempts in zip(tasks, zip(*rounds, strict=True), strict=True):
        solved, failed = (
            [attempt.text for attempt in attempts if attempt.passed is outcome] for outcome in (True, False)
        )
        if solved and failed:
            found.append((len(solved), AttemptPair(task, min(solved, key=len), failed[0])))
    return [pair for _, pair in sorted(found, key=lambda entry: entry[0])]


def sign_test(fixed: int, broken: int) -> float:
    """Return the probability of this many fixes or more, if a skill were as likely to break a task as to fix it."""
    changed = fixed + broken
    return sum(math.comb(changed, count) for count in range(fixed, changed + 1)) / (1 << changed)
