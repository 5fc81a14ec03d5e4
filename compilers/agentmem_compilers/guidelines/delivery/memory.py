"""A guideline store as a `Memory`."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import cycle, islice
from pathlib import Path

from agentmem_compilers.guidelines.delivery.deliverer import Deliverer
from agentmem_compilers.guidelines.delivery.selection import as_text
from agentmem_compilers.guidelines.settings import Delivery
from agentmem_compilers.guidelines.tokens import estimate_tokens
from agentmem_compilers.models.memory import Contribution, Request
from agentmem_compilers.models.runtime import Runtime
from agentmem_compilers.progress import Note
from agentmem_stores.guidelines.database import GuidelineStore
from agentmem_stores.sources.questions import Question

DECOYS = (
    "When you call `prune_hedge`, first call `check_nests`, to avoid disturbing birds in spring.",
    "When you call `fire_kiln`, raise the heat slowly, to avoid cracks in thick pots.",
    "When you call `tune_piano`, start from the middle octave, to avoid drifting at the ends.",
    "When you call `dye_wool`, soak the yarn first, to avoid patches of uneven colour.",
    "When you call `mend_sail`, use waxed thread, to avoid rot along the seam.",
)


@dataclass(frozen=True)
class GuidelineMemory:
    """`wrong` gives as many guidelines, all beside the point: the store's least relevant, and then decoys."""

    deliverer: Deliverer
    delivery: Delivery
    wrong: bool = False

    @classmethod
    def open(cls, path: Path, delivery: Delivery, runtime: Runtime) -> "GuidelineMemory":
        def count(text: str) -> int:
            return estimate_tokens(text) if runtime.settings.base_url else len(runtime.decoder.chat.encode_text(text))

        GuidelineStore(path).connection.close()  # before any model is fetched
        return cls(
            Deliverer.open(path, runtime, count, runtime.settings.model or runtime.files("model").location), delivery
        )

    def prepare(self, questions: Sequence[Question] | None) -> None:
        _ = self.deliverer.runtime.writer  # first, so that GPUs are taken in one order
        if self.deliverer.needs_vectors(self.delivery):
            _ = self.deliverer.index, self.deliverer.runtime.encoder

    def contribute(self, requests: Sequence[Request], questions: Sequence[Question]) -> list[Contribution]:
        """Guidelines are picked for a conversation's first turn, which is its task."""
        tasks = [request.turns[0].content for request in requests]
        deliveries = self.deliverer.deliver(tasks, self.delivery)
        if cut := sum("budget" in own.reasons.values() for own in deliveries):
            self.deliverer.runtime.progress(Note(f"the guidelines of {cut} question(s) were cut to fit --budget", True))
        given = [[guideline.id for guideline in own.guidelines] for own in deliveries]
        if self.wrong:
            return [Contribution(as_text(self._irrelevant(task, ids))) for task, ids in zip(tasks, given, strict=True)]
        return [
            Contribution(own.text, sources=tuple(ids), labels={"guidelines": ids})
            for own, ids in zip(deliveries, given, strict=True)
        ]

    def control(self, condition: str, questions: Sequence[Question]) -> "GuidelineMemory":
        """The `text` control is the whole playbook, with no budget."""
        if condition == "wrong":
            return replace(self, wrong=True)
        return replace(self, delivery=Delivery(select="all", budget=10**9))

    def _irrelevant(self, task: str, given: Sequence[str]) -> list[str]:
        others = [own for own in self.deliverer.playbook.usable() if own.id not in given]
        if others and self.deliverer.needs_vectors(self.delivery):
            (cosines,) = self.deliverer.index.cosines([task])
            others.sort(key=lambda own: cosines[own.id])
        else:
            others = []
        return [*(own.line for own in others), *islice(cycle(DECOYS), len(given))][: len(given)]
