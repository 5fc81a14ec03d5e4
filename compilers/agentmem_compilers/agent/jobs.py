"""One caller's request to a shared model, the events that answer it, and the ways to run many at once."""

from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

from agentmem_compilers.agent.turn import Turn
from agentmem_compilers.models.generator import Decoding, Reply, StreamingGenerator, TextGenerator
from agentmem_compilers.models.llm.calling.lark import not_enforced
from agentmem_compilers.models.request import Contribution, Request, framed
from agentmem_stores.sources.questions import Question
from agentmem_stores.sources.tools.definitions import Tool

if TYPE_CHECKING:
    from agentmem_compilers.models.llm.decoder import Decoder


@dataclass(frozen=True)
class Recalled:
    """What the memories add: `text` to the system instruction, and `context` before the question.

    A job that wants a reply also gets its `turn`, by which the caller reviews that.
    """

    text: str
    context: str
    trace: Sequence[Mapping[str, Any]]
    not_enforced: Mapping[str, list[str]] = field(default_factory=dict)
    turn: Turn | None = None
    is_aside: bool = False

    @classmethod
    def of(cls, parts: Sequence[Contribution], trace: Sequence[Mapping[str, Any]], tools: Sequence[Tool]) -> "Recalled":
        text = "\n\n".join(part.text for part in parts if part.text)
        context = "\n\n".join(part.context for part in parts if part.context)
        # Only a small model of our own needs telling to answer from facts.
        is_aside = all(part.kind == "facts" for part in parts if part.context)
        return cls(text, context, trace, not_enforced(tools), is_aside=is_aside)

    def before(self, question: str = "") -> str:
        """The context, followed by the question."""
        return framed(self.context, question, is_aside=self.is_aside)

    @property
    def reported(self) -> dict[str, Any]:
        """The fields that a response reports to its caller. `compiled` says what a skill replaced, and who answered."""
        remarks = {"compiled": self.turn and self.turn.labels.get("compiled"), "not_enforced": self.not_enforced}
        return {"trace": self.trace} | {name: remark for name, remark in remarks.items() if remark}


Event = Recalled | str | Reply | Exception


@dataclass(eq=False)
class ChatJob:
    """`send` gets a `Recalled`, then pieces of text, then the `Reply`; an exception ends the job at any point.

    With no `decoding`, or if a fallback is to answer, it gets only the `Recalled`. A reply ends before the first of its
    `stops`. A `bare` request gets no memories, and no `Recalled`. `doubt` is what the caller has against the skill.
    """

    question: Question
    send: Callable[[Event], None]
    decoding: Decoding | None = None
    stops: Sequence[str] = ()
    bare: Request | None = None
    doubt: str | None = None
    is_cancelled: bool = field(default=False, init=False)
    is_done: bool = field(default=False, init=False)
    _text: str = field(default="", init=False)
    _sent: int = field(default=0, init=False)
    _is_stopped: bool = field(default=False, init=False)

    def hear(self, piece: str, tokens: int) -> bool:
        """Take the next piece of the reply. Returns whether to go on decoding."""
        if not self._is_stopped:
            self._text += piece
        if found := [position for stop in self.stops if (position := self._text.find(stop, self._sent)) >= 0]:
            self._text, self._is_stopped = self._text[: min(found)], True
        self._send_all_but(0 if self._is_stopped else max(map(self._partial_stop_length, self.stops), default=0))
        return not (self._is_stopped or self.is_cancelled)

    def end(self, reply: Reply) -> None:
        self._send_all_but(0)
        is_cut, calls = (False, ()) if self._is_stopped else (reply.truncated, reply.tool_calls)
        self.finish(replace(reply, text=self._text, truncated=is_cut, tool_calls=calls))

    def finish(self, event: Event) -> None:
        if not self.is_done:
            self.is_done = True
            self.send(event)

    def _partial_stop_length(self, stop: str) -> int:
        """How many characters at the end of the text could be the start of this stop string."""
        return next((size for size in range(len(stop) - 1, 0, -1) if self._text.endswith(stop[:size])), 0)

    def _send_all_but(self, held: int) -> None:
        if piece := self._text[self._sent : len(self._text) - held]:
            self._sent += len(piece)
            self.send(piece)


class Runner:
    """Writes batch by batch, for teams and models that decode with `generate`. `start` blocks until all jobs end.

    At most `capacity` jobs run at once.
    """

    def __init__(self, writer: StreamingGenerator, capacity: int) -> None:
        self._writer, self.capacity = writer, capacity

    @property
    def running(self) -> int:
        return 0

    @property
    def needs_steps(self) -> bool:
        return False

    @property
    def reused_tokens(self) -> int:
        return 0

    def start(self, requests: Mapping[ChatJob, Request]) -> None:
        try:
            self._writer.stream([*requests.values()], [job.decoding for job in requests if job.decoding], [*requests])
        except Exception as error:
            for job in requests:
                job.finish(error)

    def step(self) -> None:
        pass


class LiveRunner(Runner):
    """Jobs join and leave the scheduler's running batch between two tokens."""

    def __init__(self, writer: StreamingGenerator, capacity: int, decoder: "Decoder") -> None:
        from agentmem_compilers.models.decoding.scheduler import Scheduler

        super().__init__(writer, capacity)
        self._decoder, self._scheduler = decoder, Scheduler(decoder)

    @property
    def running(self) -> int:
        return len(self._scheduler)

    @property
    def needs_steps(self) -> bool:
        return bool(self.running)

    @property
    def reused_tokens(self) -> int:
        return self._scheduler.reused_tokens

    def start(self, requests: Mapping[ChatJob, Request]) -> None:
        for job, request in requests.items():
            assert job.decoding
            try:
                self._scheduler.add(
                    self._decoder.prompt(request), job.decoding, job, request.weights, job.question.scope
                )
            except Exception as error:
                job.finish(error)

    def step(self) -> None:
        self._scheduler.step()


class EngineRunner(Runner):
    """The engine does the batching, so each request goes to it at once, on a thread of its own."""

    def __init__(self, writer: StreamingGenerator, capacity: int, on_job_end: Callable[[], None]) -> None:
        super().__init__(writer, capacity)
        self._pool, self._jobs, self._on_job_end = ThreadPoolExecutor(capacity), set[ChatJob](), on_job_end

    @property
    def running(self) -> int:
        return len(self._jobs)

    def start(self, requests: Mapping[ChatJob, Request]) -> None:
        self._jobs.update(requests)
        for job, request in requests.items():
            self._pool.submit(self._run, job, request)

    def _run(self, job: ChatJob, request: Request) -> None:
        super().start({job: request})
        self._jobs.discard(job)
        self._on_job_end()


def runner_for(writer: TextGenerator, batch_size: int, on_job_end: Callable[[], None]) -> Runner:
    """`on_job_end` is called, from any thread, when a job has ended on an engine, so that another may start."""
    from agentmem_compilers.models.decoding.local import LocalGenerator
    from agentmem_compilers.models.remote.vllm import MAX_CONCURRENT, VllmGenerator

    if isinstance(writer, VllmGenerator):
        return EngineRunner(writer, MAX_CONCURRENT, on_job_end)
    if type(writer) is LocalGenerator and writer.decoder.abilities.cache:
        return LiveRunner(writer, batch_size, writer.decoder)
    assert isinstance(writer, StreamingGenerator)
    return Runner(writer, batch_size)
