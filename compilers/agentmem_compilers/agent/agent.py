"""One model answering with any mix of memories, which share one budget of prompt tokens."""

import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from agentmem_compilers.guidelines.tokens import estimate_tokens, reader_count
from agentmem_compilers.models.generator import Decoding, Reply, TextGenerator
from agentmem_compilers.models.request import (
    DEFAULT_SYSTEM,
    Contribution,
    Count,
    MemorySource,
    Request,
    combine,
    framed,
    without_compiled,
)
from agentmem_compilers.models.runtime import Runtime
from agentmem_compilers.progress import Note, Progress, Step, silent
from agentmem_stores.errors import InputError
from agentmem_stores.sources.messages import ToolCall
from agentmem_stores.sources.questions import Question
from agentmem_stores.sources.tools.definitions import Toolset

_SEAM_TOKENS = 3  # texts can take more tokens when they are joined than when they are apart
_REPLY_SHARE = 4  # at most a quarter of the context is kept for the reply


@dataclass(frozen=True)
class Budget:
    """Memories add at most `limit` tokens to a prompt. Together they must also fit `room`, the model's free context."""

    limit: int | None = None
    count: Count = estimate_tokens
    room: Callable[[Request], int] | None = None
    progress: Progress = silent

    @classmethod
    def of(cls, runtime: Runtime, limit: int | None, reply_tokens: int) -> "Budget":
        def room(request: Request) -> int:
            decoder = runtime.decoder
            reply = min(reply_tokens, decoder.context // _REPLY_SHARE)
            return (
                decoder.context - len(decoder.chat.encode(request.system, request.turns, request.listed_tools)) - reply
            )

        return cls(limit, reader_count(runtime), room if runtime.settings.is_local else None, runtime.progress)

    def fit(self, requests: Sequence[Request], parts: Sequence[list[Contribution]]) -> list[list[Contribution]]:
        fitted = list(map(self._fit, requests, parts))
        if cut_count := sum(kept is not whole for kept, whole in zip(fitted, parts, strict=True)):
            limit = "the model's context" if self.limit is None else "--context-budget or the model's context"
            self.progress(
                Note(f"the memories of {cut_count} question(s) were cut to fit {limit}; --trace says how", True)
            )
        return fitted

    def trace(self, parts: Sequence[Contribution]) -> list[dict[str, Any]]:
        return [
            {
                "memory": part.kind,
                "tokens": part.tokens(self.count),
                "forms": [form for form, is_used in _forms(part).items() if is_used],
                "sources": list(part.sources),
                "cut": part.was_cut,
                "left_out": list(part.left_out),
            }
            | {key: part.labels[key] for key in ("compiled", "prompt_changed") if key in part.labels}
            for part in parts
        ]

    def _fit(self, request: Request, parts: list[Contribution]) -> list[Contribution]:
        """Each memory first gets the tokens that it cannot do without.

        The rest of the budget is shared equally, and what one memory does not need goes to the others.
        """
        active = [index for index, part in enumerate(parts) if part.text or part.context or part.soft_count]
        limits = [] if self.limit is None else [self.limit]
        # A memory that is alone in the prompt already keeps within the model's context.
        if self.room and len(active) > 1:
            limits.append(self.room(without_compiled(request, parts)))
        if not limits:
            return parts
        frames = [text for part in parts for text in part.soft_frame or ()]
        if any(part.context or part.soft_as_context for part in parts):
            frames.append(framed(""))
        remaining = min(limits) - sum(map(self.count, frames)) - _SEAM_TOKENS * len(active)
        wanted = {index: parts[index].tokens(self.count) for index in active}
        if sum(wanted.values()) <= max(remaining, 0):
            return parts
        minimum = {index: self._shrunk(parts[index], 0).tokens(self.count) for index in active}
        if self.limit is not None and (fixed := sum(minimum.values())) > self.limit:
            raise InputError(f"--context-budget is {self.limit:,}, but what cannot be cut takes {fixed:,} tokens")
        fitted, remaining = list(parts), remaining - sum(minimum.values())
        for served, index in enumerate(sorted(active, key=lambda index: wanted[index] - minimum[index])):
            if (share := minimum[index] + max(remaining, 0) // (len(active) - served)) < wanted[index]:
                fitted[index] = self._shrunk(parts[index], share)
            remaining -= fitted[index].tokens(self.count) - minimum[index]
        return fitted if any(kept is not whole for kept, whole in zip(fitted, parts, strict=True)) else parts

    def _shrunk(self, part: Contribution, tokens: int) -> Contribution:
        if not part.within:
            return part
        shorter = part.within(tokens, self.count)
        return replace(
            shorter, was_cut=True, left_out=tuple(source for source in part.sources if source not in shorter.sources)
        )


def _forms(part: Contribution) -> dict[str, object]:
    return {"text": part.text or part.context, "soft": part.soft_count, "compiled": part.hooks, "adapter": part.weights}


@dataclass(frozen=True)
class Answer:
    """`seconds` leaves out loading; a batch's time is shared among its rows. `labels` come from the memories.

    `trace` says what each memory added. `offered_tools` is whether the model had any tool to call.
    """

    question: Question
    text: str
    labels: Mapping[str, Any]
    sources: tuple[str, ...]
    prompt_tokens: int
    new_tokens: int
    truncated: bool
    seconds: float
    trace: Sequence[Mapping[str, Any]] = ()
    tool_calls: tuple[ToolCall, ...] = ()
    offered_tools: bool = False

    @property
    def shown(self) -> str:
        """The reply's text, and then each tool call on a line of its own."""
        return "\n".join(filter(None, [self.text, *map(str, self.tool_calls)]))

    def record(self) -> dict[str, Any]:
        """The answer as `ask --json` prints it. The question's unknown fields pass through."""
        fields = {
            "id": self.question.id,
            "question": self.question.text,
            "answer": self.text,
            "skill": None,
            **self.labels,
            "sources": list(self.sources),
            "prompt_tokens": self.prompt_tokens,
            "new_tokens": self.new_tokens,
            "truncated": self.truncated,
            "seconds": self.seconds,
        }
        if self.offered_tools:
            fields["tool_calls"] = [
                {"id": call.id, "name": call.name, "arguments": call.arguments} for call in self.tool_calls
            ]
        return fields | {name: value for name, value in self.question.extra.items() if name not in fields}


@dataclass(frozen=True)
class Agent:
    """`toolset` and `tool_choice` are the defaults for questions that do not set their own."""

    writer: TextGenerator
    memories: Sequence[MemorySource] = ()
    system: str = DEFAULT_SYSTEM
    decoding: Decoding = Decoding()  # noqa: RUF009 (frozen, so sharing it is safe)
    budget: Budget = field(default_factory=Budget)
    toolset: Toolset | None = None
    tool_choice: str | None = None
    model_name: str = ""

    def ask(self, question: str | Question, on_text: Callable[[str], None] | None = None) -> Answer:
        """Answer one question; `on_text` receives the reply as it is written."""
        return next(self._answers([Question.of(question) if isinstance(question, str) else question], on_text))

    def ask_all(
        self, questions: Sequence[Question], progress: Progress = silent, label: str = "answering"
    ) -> Iterator[Answer]:
        """Answer in batches, in order. Every question is checked before the first is answered."""
        progress(Step(label, 0, len(questions)))
        for done, answer in enumerate(self._answers(questions, None), 1):
            if done % self.decoding.batch_size == 0 or done == len(questions):
                progress(Step(label, done, len(questions)))
            yield answer

    def prepare(self, questions: Sequence[Question]) -> tuple[list[Request], list[list[Contribution]]]:
        """Each question's request, and what each memory added to it. Refuses one that does not fit the model."""
        requests, parts = gather(self.memories, questions, self.system, self.budget, self.toolset)
        for row, question in enumerate(questions):
            try:
                requests[row] = _with_choice(requests[row], question, self.tool_choice)
                self.writer.check(requests[row])
            except InputError as error:
                raise InputError(f"question {question.id}: {error}") from error
        return requests, parts

    def _answers(self, questions: Sequence[Question], on_text: Callable[[str], None] | None) -> Iterator[Answer]:
        if not questions:
            return
        started = time.perf_counter()
        requests, parts = self.prepare(questions)
        preparing = (time.perf_counter() - started) / len(questions)
        for start in range(0, len(questions), self.decoding.batch_size):
            started = time.perf_counter()
            replies = self.writer.write(requests[start : start + self.decoding.batch_size], self.decoding, on_text)
            seconds = preparing + (time.perf_counter() - started) / len(replies)
            for row, reply in enumerate(replies, start):
                yield self._answer(questions[row], requests[row], parts[row], reply, seconds)

    def _answer(
        self, question: Question, request: Request, parts: Sequence[Contribution], reply: Reply, seconds: float
    ) -> Answer:
        labels = {key: value for part in parts for key, value in part.labels.items()}
        of_team = {"latent_steps": reply.latent_steps, "notes": reply.notes}
        return Answer(
            question=question,
            text=reply.text,
            labels=labels | {key: value for key, value in of_team.items() if value is not None},
            sources=tuple(source for part in parts for source in part.sources),
            prompt_tokens=reply.prompt_tokens,
            new_tokens=reply.new_tokens,
            truncated=reply.truncated,
            seconds=seconds,
            trace=self.budget.trace(parts),
            tool_calls=reply.tool_calls,
            offered_tools=bool(request.toolset and request.toolset.tools),
        )


def gather(
    memories: Sequence[MemorySource],
    questions: Sequence[Question],
    system: str,
    budget: Budget,
    toolset: Toolset | None = None,
) -> tuple[list[Request], list[list[Contribution]]]:
    """Each question's request, and what each memory added to it within the budget."""
    toolsets = [
        toolset if question.tools is None else Toolset(question.tools) if question.tools else None
        for question in questions
    ]
    bare = [Request.of(question.messages, system, tools) for question, tools in zip(questions, toolsets, strict=True)]
    by_memory = [memory.contribute(bare, questions) for memory in memories]
    parts = budget.fit(bare, [[contributions[row] for contributions in by_memory] for row in range(len(questions))])
    return [combine(request, contributions) for request, contributions in zip(bare, parts, strict=True)], parts


def _with_choice(request: Request, question: Question, default: str | None) -> Request:
    """Apply the tool choice. This comes after the memories, since a skill may supply the tools."""
    choice = question.tool_choice or default
    if request.toolset is None and question.expected_calls is not None:
        return request  # a control that lacks the skill lacks its tools too
    try:
        toolset = (request.toolset or Toolset()).choosing(choice) if choice else request.toolset
    except ValueError as error:
        raise InputError(str(error)) from error
    return (
        replace(request, toolset=replace(toolset, parallel=question.parallel_calls))
        if toolset and request.toolset
        else request
    )
