"""One caller's request to a shared model, and the events that answer it."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from agentmem_compilers.models.generator import Reply
from agentmem_compilers.models.request import Contribution, Request
from agentmem_stores.sources.questions import Question


@dataclass(frozen=True)
class Recalled:
    """What the memories add: `text` to the system instruction, and `context` before the question."""

    text: str
    context: str
    trace: Sequence[Mapping[str, Any]]
    not_enforced: Mapping[str, list[str]] = field(default_factory=dict)

    @classmethod
    def of(cls, parts: Sequence[Contribution], trace: Sequence[Mapping[str, Any]]) -> "Recalled":
        texts, contexts = ([getattr(part, name) for part in parts] for name in ("text", "context"))
        return cls("\n\n".join(filter(None, texts)), "\n\n".join(filter(None, contexts)), trace)

    @property
    def reported(self) -> dict[str, Any]:
        """The fields that a response reports to its caller. `compiled` says what text a skill replaced."""
        compiled = next((entry["compiled"] for entry in self.trace if "compiled" in entry), None)
        remarks = {"compiled": compiled, "not_enforced": self.not_enforced}
        return {"trace": self.trace} | {name: remark for name, remark in remarks.items() if remark}


@dataclass(frozen=True)
class Sampling:
    """With no `seed`, a random one is used."""

    temperature: float = 0.0
    seed: int | None = None
    schema: str | None = None
    top_p: float = 1.0
    top_k: int = 0
    frequency_penalty: float = 0.0
    presence_penalty: float = 0.0
    repetition_penalty: float = 1.0


Event = Recalled | str | Reply | Exception


@dataclass(eq=False)
class Job:
    """`send` gets a `Recalled`, then pieces of text, then the `Reply`; an exception ends the job at any point.

    With no `sampling`, it gets only the `Recalled`. A reply ends before the first of its `stops`. A `bare` request gets
    no memories, and no `Recalled`.
    """

    question: Question
    send: Callable[[Event], None]
    sampling: Sampling | None = None
    max_tokens: int = 256
    stops: Sequence[str] = ()
    bare: Request | None = None
    is_cancelled: bool = field(default=False, init=False)
    is_done: bool = field(default=False, init=False)
    _text: str = field(default="", init=False)
    _sent: int = field(default=0, init=False)
    _is_stopped: bool = field(default=False, init=False)

    def hear(self, piece: str, tokens: int) -> bool:
        """Take the next piece of the reply, which now has `tokens` tokens. Returns whether to go on decoding."""
        self._text += "" if self._is_stopped else piece
        if found := [position for stop in self.stops if (position := self._text.find(stop, self._sent)) >= 0]:
            self._text, self._is_stopped = self._text[: min(found)], True
        self._send_all_but(0 if self._is_stopped else max(map(self._partial_stop_length, self.stops), default=0))
        return not (self._is_stopped or self.is_cancelled) and tokens < self.max_tokens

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
