"""Three ways to write the replies of many callers: in a running batch, batch by batch, or on an engine."""

import secrets
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, replace

from agentmem_compilers.agent.jobs import Job, Sampling
from agentmem_compilers.models.decoding.generate import LocalGenerator
from agentmem_compilers.models.decoding.scheduler import Scheduler
from agentmem_compilers.models.generator import Decoding, StreamingGenerator, TextGenerator
from agentmem_compilers.models.remote.vllm.writer import VllmGenerator
from agentmem_compilers.models.request import Request

_ENGINE_REQUESTS = 256


class Runner:
    """Writes batch by batch, for teams and models that decode with `generate`. `start` blocks until all jobs end."""

    def __init__(self, writer: StreamingGenerator, decoding: Decoding) -> None:
        self._writer, self._decoding = writer, decoding

    @property
    def running(self) -> int:
        return 0

    @property
    def needs_steps(self) -> bool:
        return False

    @property
    def reused_tokens(self) -> int:
        return 0

    def takes(self, job: Job, taken: Sequence[Job]) -> bool:
        """Whether this job can start now, in a batch with the jobs already `taken`."""
        return len(taken) < self._decoding.batch_size and all(_may_share_batch(job, other) for other in taken)

    def start(self, requests: Mapping[Job, Request]) -> None:
        self._write(requests)

    def step(self) -> None:
        pass

    def _write(self, requests: Mapping[Job, Request]) -> None:
        try:
            self._writer.stream([*requests.values()], self._decoding_for([*requests]), [*requests])
        except Exception as error:
            for job in requests:
                job.finish(error)

    def _decoding_for(self, jobs: Sequence[Job]) -> Decoding:
        sampling = jobs[0].sampling or Sampling()
        chosen = asdict(replace(sampling, seed=secrets.randbits(32)) if sampling.seed is None else sampling)
        return replace(self._decoding, max_new_tokens=max(job.max_tokens for job in jobs), **chosen)


class ContinuousRunner(Runner):
    def __init__(self, writer: LocalGenerator, decoding: Decoding) -> None:
        super().__init__(writer, decoding)
        self._decoder, self._scheduler = writer.decoder, Scheduler(writer.decoder)

    @property
    def running(self) -> int:
        return len(self._scheduler)

    @property
    def needs_steps(self) -> bool:
        return bool(self.running)

    @property
    def reused_tokens(self) -> int:
        return self._scheduler.reused_tokens

    def takes(self, job: Job, taken: Sequence[Job]) -> bool:
        return self.running + len(taken) < self._decoding.batch_size

    def start(self, requests: Mapping[Job, Request]) -> None:
        for job, request in requests.items():
            try:
                prompt, decoding = self._decoder.prompt(request), self._decoding_for([job])
                if self._decoder.can_cache(prompt, job.max_tokens):
                    self._scheduler.add(prompt, decoding, job, request.weights, job.question.scope)
                else:
                    self._write({job: request})
            except Exception as error:
                job.finish(error)

    def step(self) -> None:
        self._scheduler.step()


class EngineRunner(Runner):
    """The engine does the batching, so each request goes to it at once, on a thread of its own."""

    def __init__(self, writer: VllmGenerator, decoding: Decoding, on_job_end: Callable[[], None]) -> None:
        super().__init__(writer, decoding)
        self._pool, self._jobs, self._on_job_end = ThreadPoolExecutor(_ENGINE_REQUESTS), set[Job](), on_job_end

    @property
    def running(self) -> int:
        return len(self._jobs)

    def takes(self, job: Job, taken: Sequence[Job]) -> bool:
        return self.running + len(taken) < _ENGINE_REQUESTS

    def start(self, requests: Mapping[Job, Request]) -> None:
        self._jobs.update(requests)
        for job, request in requests.items():
            self._pool.submit(self._run, job, request)

    def _run(self, job: Job, request: Request) -> None:
        self._write({job: request})
        self._jobs.discard(job)
        self._on_job_end()


def runner_for(writer: TextGenerator, decoding: Decoding, on_job_end: Callable[[], None]) -> Runner:
    """`on_job_end` is called, from any thread, when a job has ended on an engine, so that another may start."""
    if isinstance(writer, VllmGenerator):
        return EngineRunner(writer, decoding, on_job_end)
    if type(writer) is LocalGenerator and writer.decoder.abilities.cache:
        return ContinuousRunner(writer, decoding)
    assert isinstance(writer, StreamingGenerator)
    return Runner(writer, decoding)


def _may_share_batch(job: Job, other: Job) -> bool:
    """Sampling is seeded by the prompt, so two equal prompts in one batch would get the same reply."""
    is_unseeded = job.sampling and job.sampling.temperature and job.sampling.seed is None
    return job.sampling == other.sampling and not (is_unseeded and job.question.messages == other.question.messages)
