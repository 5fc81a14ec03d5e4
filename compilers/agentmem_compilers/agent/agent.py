"""One model answering with any mix of memories, which share one budget of prompt tokens."""

import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

from agentmem_compilers.agent.turn import FALLBACK, SKILL, TEXT, Framed, Turn
from agentmem_compilers.models.generator import Decoding, Reply, TextGenerator
from agentmem_compilers.models.request import (
    DEFAULT_SYSTEM,
    Contribution,
    Count,
    MemorySource,
    Request,
    are_asides,
    combine,
    framed,
    without_compiled,
)
from agentmem_compilers.models.runtime import Runtime
from agentmem_compilers.models.tokens import estimate_tokens, reader_count
from agentmem_compilers.progress import Note, Progress, Step, silent
from agentmem_compilers.skill.guard.doubts import UNSUPPORTED, Guarded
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
            frames.append(framed(" ", is_aside=True) if are_asides(parts) else framed(""))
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

    `trace` says what each memory added. `offered_tools` is whether the model had any tool to call. `draft` is what a
    guarded skill wrote, whoever answered in the end.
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
    draft: Reply | None = None

    @property
    def shown(self) -> str:
        """The reply's text, and then each tool call on a line of its own."""
        return "\n".join(filter(None, [self.text, *map(str, self.tool_calls)]))

    @property
    def handover(self) -> str | None:
        """Who answered in place of a guarded skill, and why."""
        compiled = self.labels.get("compiled", {})
        taker = compiled.get("answered_by", SKILL)
        return None if taker == SKILL else f"answered by the {taker} ({compiled['reason']})"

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
    """`toolset` and `tool_choice` are the defaults for questions that do not set their own.

    The `fallback` answers the turns that a skill's guard doubts.
    """

    writer: TextGenerator
    memories: Sequence[MemorySource] = ()
    system: str = DEFAULT_SYSTEM
    decoding: Decoding = Decoding()  # noqa: RUF009 (frozen, so sharing it is safe)
    budget: Budget = field(default_factory=Budget)
    toolset: Toolset | None = None
    tool_choice: str | None = None
    model_name: str = ""
    fallback: TextGenerator | None = None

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

    def prepare(self, questions: Sequence[Question]) -> list[Turn]:
        """Consult the memories. A question that does not fit the model is refused, unless a fallback can take it."""
        turns = []
        requests, parts = gather(self.memories, questions, self.system, self.budget, self.toolset)
        for question, request, contributions in zip(questions, requests, parts, strict=True):
            try:
                turns.append(self._turn(question, Framed(self._with_choice(request, question), contributions)))
            except InputError as error:
                raise InputError(f"question {question.id}: {error}") from error
        return turns

    def _turn(self, question: Question, framed: Framed) -> Turn:
        guarded = next((part for part in framed.parts if isinstance(part, Guarded)), None)
        turn = Turn(framed, guarded, self._as_text(question, framed.parts, guarded) if guarded else None)
        turn.doubt(guarded.doubt if guarded else None)
        try:
            if turn.answered_by == SKILL:
                self.writer.check(framed.request)
        except InputError:
            if not (guarded and guarded.has_fallback):
                raise
            turn.doubt(UNSUPPORTED)
        return turn

    def _as_text(self, question: Question, parts: Sequence[Contribution], guarded: Guarded) -> Framed | None:
        """Frame the question for whoever would take it from the skill, if anyone can."""
        if not (guarded.has_fallback or (guarded.as_text and guarded.guard and guarded.guard.text_takes)):
            return None
        unchanged = {key: value for key, value in guarded.labels.items() if key == "prompt_changed"}
        text = guarded.as_text or Contribution(kind=guarded.kind, toolset=_listed(guarded.toolset))
        parts = [replace(text, labels={**text.labels, **unchanged}) if part is guarded else part for part in parts]
        request = self._with_choice(combine(_bare(question, self.system, self.toolset), parts), question)
        with suppress(InputError):
            if not guarded.has_fallback:
                self.writer.check(request)
            return Framed(request, parts)
        return None

    def _with_choice(self, request: Request, question: Question) -> Request:
        """Apply the tool choice. This comes after the memories, since a skill may supply the tools."""
        choice = question.tool_choice or self.tool_choice
        if request.toolset is None and question.expected_calls is not None:
            return request  # a control that lacks the skill lacks its tools too
        try:
            toolset = (request.toolset or Toolset()).choosing(choice) if choice else request.toolset
        except ValueError as error:
            raise InputError(str(error)) from error
        if not (toolset and request.toolset):
            return request
        return replace(request, toolset=replace(toolset, parallel=question.parallel_calls))

    def _answers(self, questions: Sequence[Question], on_text: Callable[[str], None] | None) -> Iterator[Answer]:
        if not questions:
            return
        started = time.perf_counter()
        turns = self.prepare(questions)
        preparing = (time.perf_counter() - started) / len(questions)
        for start in range(0, len(questions), self.decoding.batch_size):
            started = time.perf_counter()
            replies = self._replies(turns[start : start + self.decoding.batch_size], on_text)
            seconds = preparing + (time.perf_counter() - started) / len(replies)
            for row, reply in enumerate(replies, start):
                yield self._answer(questions[row], turns[row], reply, seconds)

    def _replies(self, turns: Sequence[Turn], on_text: Callable[[str], None] | None) -> list[Reply]:
        """A turn whose reply the guard refuses is asked again, of the text or of the fallback."""
        replies: dict[Turn, Reply] = {}
        for taker, writer in ((SKILL, self.writer), (TEXT, self.writer), (FALLBACK, self.fallback)):
            if not (own := [turn for turn in turns if turn.answered_by == taker]):
                continue
            assert writer
            is_held = own[0].is_held_back
            written = writer.write([turn.framed.request for turn in own], self.decoding, None if is_held else on_text)
            replies |= {turn: reply for turn, reply in zip(own, written, strict=True) if turn.review(reply)}
            if on_text and is_held and own[0] in replies:
                on_text(written[0].text)
        return [replies[turn] for turn in turns]

    def _answer(self, question: Question, turn: Turn, reply: Reply, seconds: float) -> Answer:
        request, parts = turn.framed.request, turn.framed.parts
        of_team = {"latent_steps": reply.latent_steps, "notes": reply.notes}
        return Answer(
            question=question,
            text=reply.text,
            labels=turn.labels | {key: value for key, value in of_team.items() if value is not None},
            sources=tuple(source for part in parts for source in part.sources),
            prompt_tokens=reply.prompt_tokens,
            new_tokens=reply.new_tokens,
            truncated=reply.truncated,
            seconds=seconds,
            trace=self.budget.trace(parts),
            tool_calls=reply.tool_calls,
            offered_tools=bool(request.toolset and request.toolset.tools),
            draft=turn.draft,
        )


def gather(
    memories: Sequence[MemorySource],
    questions: Sequence[Question],
    system: str,
    budget: Budget,
    toolset: Toolset | None = None,
) -> tuple[list[Request], list[list[Contribution]]]:
    """Each question's request, and what each memory added to it within the budget."""
    bare = [_bare(question, system, toolset) for question in questions]
    by_memory = [memory.contribute(bare, questions) for memory in memories]
    parts = budget.fit(bare, [[contributions[row] for contributions in by_memory] for row in range(len(questions))])
    return [combine(request, contributions) for request, contributions in zip(bare, parts, strict=True)], parts


def _bare(question: Question, system: str, toolset: Toolset | None) -> Request:
    if question.tools is not None:
        toolset = Toolset(question.tools) if question.tools else None
    return Request.of(question.messages, system, toolset)


def _listed(toolset: Toolset | None) -> Toolset | None:
    return toolset and replace(toolset, compiled=())
