"""One budget of prompt tokens for all memories together, and the trace of what each added."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from agentmem_compilers.guidelines.tokens import estimate_tokens, reader_count
from agentmem_compilers.models.request import Contribution, Count, Request, framed, without_compiled
from agentmem_compilers.models.runtime import Runtime
from agentmem_compilers.progress import Note, Progress, silent
from agentmem_stores.errors import InputError

_SEAM_TOKENS, _REPLY_SHARE = 3, 4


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
            | ({"compiled": part.labels["compiled"]} if "compiled" in part.labels else {})
            for part in parts
        ]

    def _fit(self, request: Request, parts: list[Contribution]) -> list[Contribution]:
        """Each memory first gets the tokens that it cannot do without.

        The rest of the budget is shared equally, and what one memory does not need goes to the others.
        """
        active = [index for index, part in enumerate(parts) if part.text or part.context or part.soft_count]
        limits = [] if self.limit is None else [self.limit]
        # A memory that is alone in the prompt already keeps within the model's context.
        limits += [self.room(without_compiled(request, parts))] if self.room and len(active) > 1 else []
        if not limits:
            return parts
        frames = [text for part in parts for text in part.soft_frame or ()]
        frames += [framed("")] * any(part.context or part.soft_as_context for part in parts)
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
