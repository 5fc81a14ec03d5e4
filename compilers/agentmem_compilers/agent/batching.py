"""A thread that owns the models, and answers the jobs of many callers in batches."""

import secrets
import threading
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import asdict, replace
from typing import Any, Self, TypeVar

from agentmem_compilers.agent.agent import gather
from agentmem_compilers.agent.jobs import Job, Recalled, Sampling
from agentmem_compilers.agent.live import LiveMemories, open_live
from agentmem_compilers.agent.setup import AgentSettings
from agentmem_compilers.models.calling.lark import not_enforced
from agentmem_compilers.models.memory import Request
from agentmem_compilers.models.runtime import Runtime
from agentmem_compilers.models.writer import Streams
from agentmem_compilers.progress import Progress, silent
from agentmem_stores.errors import AgentmemError, InputError

MAX_WAITING = 256
T = TypeVar("T")


class BusyError(AgentmemError):
    """Too many jobs are waiting."""


class Batcher:
    """Entering it loads the models. Jobs that arrive while a batch runs form the next, oldest first."""

    def __init__(self, settings: AgentSettings, progress: Progress = silent, max_waiting: int = MAX_WAITING) -> None:
        self.settings, self._progress, self._max_waiting = settings, progress, max_waiting
        self.model, self.batches, self.jobs = settings.models.model, 0, 0
        self._waiting: deque[Job] = deque()
        self._calls: deque[tuple[Callable[[Runtime], Any], Future[Any]]] = deque()
        self._changed, self._is_closed = threading.Condition(), False
        self._loaded: Future[LiveMemories] = Future()
        self._thread = threading.Thread(target=self._run, daemon=True)

    def __enter__(self) -> Self:
        self._thread.start()
        self._loaded.result()
        return self

    def __exit__(self, *_: object) -> None:
        with self._changed:
            self._is_closed = True
            self._changed.notify()
        self._thread.join()

    @property
    def waiting(self) -> int:
        with self._changed:
            return sum(not job.is_cancelled for job in self._waiting)

    @property
    def problems(self) -> dict[str, str]:
        return self._loaded.result().problems

    def submit(self, job: Job) -> None:
        with self._changed:
            self._waiting = deque(own for own in self._waiting if not own.is_cancelled)
            if len(self._waiting) >= self._max_waiting:
                raise BusyError(f"{len(self._waiting):,} requests are waiting already; try again shortly")
            self._waiting.append(job)
            self._changed.notify()

    def call(self, function: Callable[[Runtime], T]) -> Future[T]:
        """Run other work that needs the models, between two batches."""
        with self._changed:
            if len(self._calls) >= self._max_waiting:
                raise BusyError(f"{len(self._calls):,} requests are waiting already; try again shortly")
            self._calls.append((function, result := Future[T]()))
            self._changed.notify()
        return result

    def _run(self) -> None:
        try:
            with open_live(self.settings, self._progress) as live:
                if self.settings.models.is_local:
                    self.model = live.runtime.files("model").identity.name
                self._loaded.set_result(live)
                while (batch := self._next_batch()) or self._calls:
                    self._make_calls(live.runtime)
                    if batch:
                        self.batches, self.jobs = self.batches + 1, self.jobs + len(batch)
                        self._answer(live, batch)
        except Exception as error:
            if self._loaded.done():
                raise
            self._loaded.set_exception(error)

    def _make_calls(self, runtime: Runtime) -> None:
        for _ in range(len(self._calls)):
            function, result = self._calls.popleft()
            if result.set_running_or_notify_cancel():
                try:
                    result.set_result(function(runtime))
                except Exception as error:
                    result.set_exception(error)

    def _next_batch(self) -> list[Job]:
        """Empty if only calls are waiting, or once closed and drained."""
        with self._changed:
            while not (waiting := [job for job in self._waiting if not job.is_cancelled]):
                if self._is_closed or self._calls:
                    break
                self._changed.wait()
            batch: list[Job] = []
            for job in waiting:
                if len(batch) < self.settings.decoding.batch_size and all(_may_share(job, own) for own in batch):
                    batch.append(job)
            self._waiting = deque(job for job in waiting if job not in batch)
            return batch

    def _answer(self, live: LiveMemories, batch: Sequence[Job]) -> None:
        """No failure of a batch ends the thread: its callers get it."""
        try:
            requests = self._recall(live, batch)
            if requests:
                self._write(live, requests)
        except Exception as error:
            for job in batch:
                job.finish(error)

    def _recall(self, live: LiveMemories, batch: Sequence[Job]) -> dict[Job, Request]:
        """The requests of the jobs that want a reply. A bad question fails alone."""
        questions = [job.question for job in batch]
        try:
            if batch[0].sampling:
                requests, parts = live.agent().prepare(questions)
            else:
                requests, parts = gather(live.memories(), questions, self.settings.system, live.budget)
        except InputError as error:
            if len(batch) > 1:
                return {job: request for own in batch for job, request in self._recall(live, [own]).items()}
            batch[0].finish(error.__cause__ if isinstance(error.__cause__, InputError) else error)
            return {}
        for job, own in zip(batch, parts, strict=True):
            recalled = replace(
                Recalled.of(own, live.budget.trace(own)), not_enforced=not_enforced(job.question.tools or ())
            )
            (job.send if job.sampling else job.finish)(recalled)
        return {job: request for job, request in zip(batch, requests, strict=True) if job.sampling}

    def _write(self, live: LiveMemories, requests: dict[Job, Request]) -> None:
        jobs, writer = list(requests), live.writer
        sampling = jobs[0].sampling or Sampling()
        chosen = asdict(replace(sampling, seed=secrets.randbits(32)) if sampling.seed is None else sampling)
        decoding = replace(self.settings.decoding, max_new_tokens=max(job.max_tokens for job in jobs), **chosen)
        assert isinstance(writer, Streams)
        writer.stream([*requests.values()], decoding, jobs)


def _may_share(one: Job, other: Job) -> bool:
    """A sample is seeded by its prompt, so two equal prompts in one batch would get the same one."""
    is_drawn = one.sampling and one.sampling.temperature and one.sampling.seed is None
    return one.sampling == other.sampling and not (is_drawn and one.question.messages == other.question.messages)
