"""One budget of prompt tokens for all memories together, and the trace of what each added."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from agentmem_compilers.guidelines.tokens import estimate_tokens, reader_count
from agentmem_compilers.models.memory import Contribution, Count, Request, framed, without_compiled
from agentmem_compilers.models.runtime import Runtime
from agentmem_compilers.progress import Note, Progress, silent
from agentmem_stores.errors import InputError

_SEAM_TOKENS, _REPLY_SHARE = 3, 4


@dataclass(frozen=True)
class Budget:
    """Memories add at most `limit` tokens to a prompt, and together no more than the `room` that the model has."""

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
        if cut := sum(own is not whole for own, whole in zip(fitted, parts, strict=True)):
            limit = "the model's context" if self.limit is None else "--context-budget or the model's context"
            self.progress(Note(f"the memories of {cut} question(s) were cut to fit {limit}; --trace says how", True))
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
            | ({"compiled": part.labels["compiled"]} if "compiled" in part.labels else {})
            for part in parts
        ]

    def _fit(self, request: Request, parts: list[Contribution]) -> list[Contribution]:
        """What cannot shrink is served first. The rest is shared equally, and what one leaves goes to the others."""
        taking = [place for place, own in enumerate(parts) if own.text or own.context or own.soft_count]
        limits = [] if self.limit is None else [self.limit]
        limits += (
            [self.room(without_compiled(request, parts))] if self.room and len(taking) > 1 else []
        )  # one alone minds the context itself
        if not limits:
            return parts
        frames = [text for own in parts for text in own.soft_frame or ()]
        frames += [framed("")] * any(own.context for own in parts)
        left = min(limits) - sum(map(self.count, frames)) - _SEAM_TOKENS * len(taking)
        wanted = {place: parts[place].tokens(self.count) for place in taking}
        if sum(wanted.values()) <= max(left, 0):
            return parts
        least = {place: self._shrunk(parts[place], 0).tokens(self.count) for place in taking}
        if self.limit is not None and (fixed := sum(least.values())) > self.limit:
            raise InputError(f"--context-budget is {self.limit:,}, but what cannot be cut takes {fixed:,} tokens")
        fitted, left = list(parts), left - sum(least.values())
        for served, place in enumerate(sorted(taking, key=lambda place: wanted[place] - least[place])):
            if (share := least[place] + max(left, 0) // (len(taking) - served)) < wanted[place]:
                fitted[place] = self._shrunk(parts[place], share)
            left -= fitted[place].tokens(self.count) - least[place]
        return fitted if any(own is not whole for own, whole in zip(fitted, parts, strict=True)) else parts

    def _shrunk(self, part: Contribution, tokens: int) -> Contribution:
        if not part.within:
            return part
        shorter = part.within(tokens, self.count)
        return replace(shorter, was_cut=True, left_out=tuple(own for own in part.sources if own not in shorter.sources))


def _forms(part: Contribution) -> dict[str, object]:
    return {"text": part.text or part.context, "soft": part.soft_count, "compiled": part.hooks, "adapter": part.weights}
