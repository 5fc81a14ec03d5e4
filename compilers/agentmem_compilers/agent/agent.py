"""One model answering with any mix of memories."""

import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from agentmem_compilers.agent.budget import Budget
from agentmem_compilers.models.generator import Decoding, TextGenerator
from agentmem_compilers.models.request import DEFAULT_SYSTEM, Contribution, MemorySource, Request, combine
from agentmem_compilers.progress import Progress, Step, silent
from agentmem_stores.errors import InputError
from agentmem_stores.sources.messages import ToolCall
from agentmem_stores.sources.questions import Question
from agentmem_stores.tools.definitions import Toolset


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
                labels = {key: value for part in parts[row] for key, value in part.labels.items()}
                labels |= {
                    key: value for key in ("latent_steps", "notes") if (value := getattr(reply, key)) is not None
                }
                sources = tuple(source for part in parts[row] for source in part.sources)
                counts = (reply.prompt_tokens, reply.new_tokens, reply.truncated)
                trace, toolset = self.budget.trace(parts[row]), requests[row].toolset
                calls = (reply.tool_calls, bool(toolset and toolset.tools))
                yield Answer(questions[row], reply.text, labels, sources, *counts, seconds, trace, *calls)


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
