"""The generators, which attempt a task with some guidelines: the built-in agent, or the user's own command."""

import io
import json
import os
import shlex
import shutil
import subprocess
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path

from agentmem_compilers.guidelines.options import GeneratorOptions
from agentmem_compilers.metrics import contains_answer
from agentmem_compilers.models.generator import Decoding
from agentmem_compilers.models.request import Request, with_text
from agentmem_compilers.models.runtime import Runtime
from agentmem_stores.errors import InputError, first_line
from agentmem_stores.sources.questions import Question
from agentmem_stores.sources.trajectories.episode import (
    FAILURE,
    INFRASTRUCTURE,
    SAY,
    SUCCESS,
    UNKNOWN,
    Episode,
    EpisodeStep,
)
from agentmem_stores.sources.trajectories.logs import LogReader

Generator = Callable[[Sequence[Question], Sequence[str]], list[Episode]]
"""A function that takes tasks and the text of each one's guidelines, and returns one episode for each task."""


def open_generator(options: GeneratorOptions, runtime: Runtime, tasks: Sequence[Question]) -> Generator:
    """Return the generator, after checking its command or the tasks. No model is loaded."""
    if options.generator is not None:
        return _CommandGenerator(options.generator, options.timeout, options.batch_size)
    if unscorable := [task.id for task in tasks if not task.is_scorable]:
        raise InputError(f"task {unscorable[0]} has no answers, pattern or forbid; add one, or give --generator")
    decoding = Decoding(options.max_new_tokens, seed=options.seed, batch_size=options.batch_size)
    return _AgentGenerator(runtime, options.system, decoding)


@dataclass(frozen=True)
class _AgentGenerator:
    """Has the model answer each task in one turn, with the guidelines in its system instruction."""

    runtime: Runtime
    system: str
    decoding: Decoding

    def __call__(self, tasks: Sequence[Question], guidelines: Sequence[str]) -> list[Episode]:
        bare = [Request.of(task.messages, self.system) for task in tasks]
        requests = [
            replace(request, system=with_text(request.system, text))
            for request, text in zip(bare, guidelines, strict=True)
        ]
        size = self.decoding.batch_size
        batches = (self.runtime.writer.write(requests[i : i + size], self.decoding) for i in range(0, len(tasks), size))
        replies = [reply.text for batch in batches for reply in batch]
        return [_scored(_answered(task, reply), task) for task, reply in zip(tasks, replies, strict=True)]


class _CommandGenerator:
    """Runs a command once for each task, with no shell.

    The command reads the task as JSON on stdin, and prints its log or just its answer.
    """

    def __init__(self, command: str, timeout: float, concurrency: int) -> None:
        try:
            self._words = shlex.split(command)
        except ValueError as error:
            raise InputError(f"--generator is not a command line: {error}") from error
        if not self._words or not shutil.which(self._words[0]):
            raise InputError(f"--generator: there is no program {''.join(self._words[:1])!r}")
        self._timeout, self._concurrency = timeout, concurrency

    def __call__(self, tasks: Sequence[Question], guidelines: Sequence[str]) -> list[Episode]:
        with ThreadPoolExecutor(self._concurrency) as pool:
            return list(pool.map(self._attempt, tasks, guidelines))

    def _attempt(self, task: Question, guidelines: str) -> Episode:
        record = {name: value for name, value in task.extra.items() if name != "reference"}
        record |= {
            "id": task.id,
            "question": task.text,
            "messages": [message.record() for message in task.messages],
            "guidelines": guidelines,
        }
        try:
            done = subprocess.run(
                self._words,
                input=json.dumps(record).encode() + b"\n",
                capture_output=True,
                timeout=self._timeout,
                check=False,
            )
        except (OSError, subprocess.TimeoutExpired) as error:
            return Episode(outcome=INFRASTRUCTURE, status=first_line(error))
        if done.returncode:
            last_line = os.fsdecode(done.stderr).strip().rpartition("\n")[2][:300]
            return Episode(outcome=INFRASTRUCTURE, status=f"it exited with {done.returncode}: {last_line}")
        try:
            episode = next(LogReader().read(Path("generator"), io.BytesIO(done.stdout)))
        except (InputError, StopIteration):
            episode = _answered(task, done.stdout.decode(errors="replace").strip())
        return _scored(episode, task)


def _answered(task: Question, reply: str) -> Episode:
    return Episode("openai-chat", task.text, [EpisodeStep(SAY, reply)])


def _scored(episode: Episode, task: Question) -> Episode:
    """Keep the log's own outcome if it has one. Otherwise score the agent's last words as `eval` scores a reply."""
    if episode.outcome == UNKNOWN and task.is_scorable:
        reply = next((step.text for step in reversed(episode.steps) if step.kind == SAY), "")
        is_right = task.is_followed_by(reply) and (not task.answers or contains_answer(reply, task.answers))
        episode.outcome = SUCCESS if is_right else FAILURE
    return episode
