"""A request to a model, and the `MemorySource` protocol, through which every kind of memory adds to one."""

from __future__ import annotations

import re
from bisect import bisect_right
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, Protocol, TypeVar, runtime_checkable

from agentmem_stores.sources.messages import Message, last_user_turn
from agentmem_stores.sources.questions import Question
from agentmem_stores.sources.tools.definitions import Tool, Toolset

if TYPE_CHECKING:
    from torch import Tensor

    from agentmem_stores.artifact import Array

DEFAULT_SYSTEM = "You are a helpful assistant."
_HEADING = "Context:\n"
_INSTRUCTION = "Answer from the context."
OPENING_TAG = "<memories>"
CLOSING_TAG = "</memories>"
_TAG_START = re.compile(r"(?i)<(?=\s*/?\s*memories)")

T = TypeVar("T")
Count = Callable[[str], int]
"""Counts the tokens in a text."""

LayerEdits = Mapping[int, Callable[["Tensor"], "Tensor"]]
"""By layer number, a change to the hidden states [B, T, D] that enter the layer."""

Updates = Mapping[str, tuple["Tensor", "Tensor"]]
"""By a linear layer's name in the model, `down` [R, I] and `up` [O, R]. Its output gains `up @ down @ input`."""


@dataclass(frozen=True)
class RowEdit:
    """An edit that can run inside a CUDA graph: `function(inputs, hidden)`, which depends on nothing else that changes.

    `inputs` is a dataclass of tensors [B, ...], with one row for each row of the batch.
    """

    function: Callable[[Any, Tensor], Tensor]
    inputs: Any

    def __call__(self, hidden: Tensor) -> Tensor:
        return self.function(self.inputs, hidden)

    @property
    def tensors(self) -> list[Tensor]:
        return list(vars(self.inputs).values())

    def with_tensors(self, tensors: Sequence[Tensor]) -> RowEdit:
        return RowEdit(self.function, type(self.inputs)(*tensors))


class HookSource(Protocol):
    def edits(self, states: Sequence[Any | None]) -> LayerEdits:
        """The edits for a batch, from each row's `Hook.state`. A row with None must stay unchanged."""


@runtime_checkable
class RoleAwareSource(Protocol):
    def for_role(self, state: Any, instruction: str) -> Any:
        """Adapt a `Hook.state` to the team role that has this instruction."""


@dataclass(frozen=True, eq=False)
class SkillUse:
    """What a server needs to apply a skill. `reader` is the id of the reader that the server must have."""

    reader: str
    memory: Array  # [S, M]
    role: Tensor  # [D]


@dataclass(frozen=True)
class Hook:
    """One row's use of a `HookSource`. It acts on the last prompt token and on every token of the reply.

    `state` is what a model in this process needs, and `skill` is the same in the form that a server takes.
    """

    source: HookSource
    state: Any
    skill: SkillUse | None = None

    def for_role(self, instruction: str) -> Hook:
        source = self.source
        return Hook(source, source.for_role(self.state, instruction)) if isinstance(source, RoleAwareSource) else self


class Weights(Protocol):
    def applied(self) -> AbstractContextManager[None]:
        """Apply these weights, such as an adapter's, to the model until the block ends."""

    def updates(self) -> list[Updates]:
        """The same weights as a sum of low-rank updates, for an engine or a file."""


@dataclass(frozen=True)
class _Stacked:
    parts: tuple[Weights, ...]

    @contextmanager
    def applied(self) -> Iterator[None]:
        with ExitStack() as stack:
            for weights in reversed(self.parts):  # a fact store's adapter comes last, and must be switched on first
                stack.enter_context(weights.applied())
            yield

    def updates(self) -> list[Updates]:
        return [updates for weights in self.parts for updates in weights.updates()]


def stacked(parts: Sequence[Weights | None]) -> Weights | None:
    """Combine several sets of weights into one that applies them all."""
    given = tuple(weights for weights in parts if weights is not None)
    return _Stacked(given) if len(given) > 1 else next(iter(given), None)


@dataclass(frozen=True)
class Request:
    """A conversation for a model to continue.

    `soft_tokens` are runs of input embeddings, each [T, D], that go at the start of the last turn. With a
    `soft_frame`, they go at the end of the system instruction instead, between its two texts. With
    `soft_as_context`, they go where a context's text would. With a `toolset`, the reply is constrained to valid calls
    or words. `public` is the start of `system` that is an agent's own prompt, and so tells nothing about its caller.
    """

    turns: tuple[Message, ...]
    system: str = DEFAULT_SYSTEM
    soft_tokens: tuple[Tensor, ...] = ()
    hooks: tuple[Hook, ...] = ()
    soft_frame: tuple[str, str] | None = None
    weights: Weights | None = None
    toolset: Toolset | None = None
    soft_as_context: bool = False
    public: str = ""

    @classmethod
    def of(cls, messages: Sequence[Message], system: str = DEFAULT_SYSTEM, toolset: Toolset | None = None) -> Request:
        """A conversation's own system turns take the place of `system`."""
        given_system = "\n\n".join(message.content for message in messages if message.role == "system")
        return cls(tuple(turn for turn in messages if turn.role != "system"), given_system or system, toolset=toolset)

    @property
    def question(self) -> str:
        return self.turns[last_user_turn(self.turns)].content

    @property
    def listed_tools(self) -> list[Tool]:
        """The tools that the prompt must describe."""
        return self.toolset.listed if self.toolset else []


@dataclass(frozen=True)
class Contribution:
    """What one memory adds to one answer. `labels` become keys of the answer, such as `skill`.

    `text` is added to the system instruction: at its end, or with `text_leads` at its start. `context` is material to
    answer from, and precedes the question. With `is_aside`, it may be beside the point, so it gets no instruction.
    `within` shortens the contribution to a number of tokens if it can, and `left_out` has the sources that it dropped.
    `system` and `toolset` take the place of the request's, for a memory that was compiled from them.
    """

    text: str = ""
    soft_tokens: Tensor | None = None
    hooks: tuple[Hook, ...] = ()
    sources: tuple[str, ...] = ()
    labels: Mapping[str, Any] = field(default_factory=dict)
    context: str = ""
    soft_frame: tuple[str, str] | None = None
    weights: Weights | None = None
    kind: str = ""
    within: Callable[[int, Count], Contribution] | None = field(default=None, compare=False)
    was_cut: bool = False
    left_out: tuple[str, ...] = ()
    system: str | None = None
    toolset: Toolset | None = None
    soft_as_context: bool = False
    text_leads: bool = False
    is_aside: bool = False

    @property
    def soft_count(self) -> int:
        return 0 if self.soft_tokens is None else len(self.soft_tokens)

    def tokens(self, count: Count) -> int:
        return self.soft_count + sum(count(text) for text in (self.text, self.context) if text)


def shrinkable(make: Callable[[Sequence[T]], Contribution], items: Sequence[T]) -> Contribution:
    """The contribution of all `items`, which come best first. To fit a budget, it drops items from the end."""

    def within(tokens: int, count: Count) -> Contribution:
        kept = bisect_right(range(1, len(items) + 1), tokens, key=lambda end: make(items[:end]).tokens(count))
        return make(items[:kept])

    return replace(make(items), within=within)


class MemorySource(Protocol):
    def prepare(self, questions: Sequence[Question] | None) -> None:
        """Refuse questions that cannot be served, then load what the others need. None means any question."""

    def contribute(self, requests: Sequence[Request], questions: Sequence[Question]) -> list[Contribution]:
        """Return a contribution for each request. Its question may say more, such as which skill to use."""

    def control(self, condition: str, questions: Sequence[Question]) -> MemorySource | None:
        """This memory as the `text` or `wrong` control for these questions; None if that is unavailable."""


@dataclass(frozen=True)
class Baselines:
    """Other ways to use one memory, by name, with None for those unavailable. An oracle may pick among `choices`."""

    memories: Mapping[str, MemorySource | None]
    choices: tuple[str, ...] = ()


@runtime_checkable
class HasBaselines(Protocol):
    def baselines(self, questions: Sequence[Question]) -> Baselines:
        """The baselines that an evaluation shows beside its three controls."""


def without_compiled(request: Request, parts: Sequence[Contribution]) -> Request:
    """The request without the system instruction and the tool descriptions that these memories stand in for."""
    for part in parts:
        system = request.system if part.system is None else part.system
        request = replace(request, system=system, toolset=part.toolset or request.toolset)
    return request


def combine(request: Request, parts: Sequence[Contribution]) -> Request:
    """The request with what each memory adds to it."""
    request = without_compiled(request, parts)
    for part in parts:
        if part.text and part.text_leads:
            request = replace(request, system=with_leading_text(request.system, part.text), public=part.text)
    for part in parts:
        request = replace(
            request,
            system=with_text(request.system, part.text) if part.text and not part.text_leads else request.system,
            soft_tokens=request.soft_tokens + ((part.soft_tokens,) if part.soft_tokens is not None else ()),
            hooks=request.hooks + part.hooks,
            soft_frame=request.soft_frame or part.soft_frame,
            soft_as_context=request.soft_as_context or part.soft_as_context,
            weights=stacked([request.weights, part.weights]),
        )
    context = "\n\n".join(part.context for part in parts if part.context)
    is_aside = are_asides(parts)
    return replace(request, turns=with_context(request.turns, context, is_aside=is_aside)) if context else request


def are_asides(parts: Sequence[Contribution]) -> bool:
    return all(part.is_aside for part in parts if part.context or part.soft_as_context)


def with_context(turns: Sequence[Message], context: str, *, is_aside: bool = False) -> tuple[Message, ...]:
    last = last_user_turn(turns)
    content = framed(context, turns[last].content, is_aside=is_aside)
    return (*turns[:last], replace(turns[last], content=content), *turns[last + 1 :])


def framed(context: str, question: str = "", *, is_aside: bool = False) -> str:
    return f"{enclosed(context)}\n\n{question}" if is_aside else f"{_HEADING}{context}\n\n{_INSTRUCTION} {question}"


def enclosed(memories: str) -> str:
    return f"{OPENING_TAG}\n{without_tags(memories)}\n{CLOSING_TAG}" if memories else ""


def without_tags(text: str) -> str:
    """Escape whatever could open or close a block of memories."""
    return _TAG_START.sub("&lt;", text)


def with_more_context(context: str, text: str) -> str:
    """Frame a question, or put `context` before the context of one that is framed already."""
    is_framed = without_context(text) != text
    return f"{_HEADING}{context}\n\n{text.removeprefix(_HEADING)}" if is_framed else framed(context, text)


def after_context(text: str) -> str:
    """The question in a `framed` text. Any other text is returned whole."""
    return text.rpartition(_INSTRUCTION)[2]


def without_context(text: str) -> str:
    """Like `after_context`, but only if the text starts like a `framed` one, since a user may have typed it."""
    return after_context(text) if text.startswith(_HEADING) else text


def with_text(system: str, text: str) -> str:
    """Put a memory's text after the system instruction. Training and answering both call this, so that they agree."""
    return f"{system}\n\n{text}".strip()


def with_leading_text(system: str, text: str) -> str:
    """Put an agent's prompt first, in place of the default instruction, so that all its requests share a prefix."""
    return text if system == DEFAULT_SYSTEM and text else with_text(text, system)
