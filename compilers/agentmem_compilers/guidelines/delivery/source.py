"""A guideline store as a `MemorySource`."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import cycle, islice
from pathlib import Path

from agentmem_compilers.guidelines.delivery.deliverer import Delivered, Deliverer, as_text
from agentmem_compilers.guidelines.options import DeliveryOptions
from agentmem_compilers.models.request import Contribution, Request, shrinkable
from agentmem_compilers.models.runtime import Runtime
from agentmem_compilers.models.tokens import reader_count
from agentmem_compilers.progress import Note
from agentmem_stores.guidelines.database import require_guideline_store
from agentmem_stores.guidelines.records import Guideline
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
    """A guideline store as a memory of an agent.

    With `wrong` it is a control, which gives the same number of guidelines, but irrelevant ones: the store's least
    relevant, and then decoys.
    """

    deliverer: Deliverer
    delivery: DeliveryOptions
    wrong: bool = False

    @classmethod
    def open(cls, path: Path, delivery: DeliveryOptions, runtime: Runtime) -> "GuidelineMemory":
        require_guideline_store(path)  # a bad path fails before any model is fetched
        model = runtime.settings.model or (runtime.files("model").location if runtime.settings.is_local else None)
        return cls(Deliverer.open(path, runtime, reader_count(runtime), model), delivery)

    def prepare(self, questions: Sequence[Question] | None) -> None:
        self.deliverer.runtime.load_writer()
        if self.deliverer.needs_vectors(self.delivery):
            _ = self.deliverer.index, self.deliverer.runtime.encoder

    def contribute(self, requests: Sequence[Request], questions: Sequence[Question]) -> list[Contribution]:
        """Guidelines are picked for a conversation's first turn, which is its task."""
        tasks = [request.turns[0].content for request in requests]
        deliveries = self.deliverer.deliver(tasks, self.delivery)
        if cut := sum(map(_is_cut, deliveries)):
            self.deliverer.runtime.progress(Note(f"the guidelines of {cut} question(s) were cut to fit --budget", True))
        if self.wrong:
            given = ([guideline.id for guideline in delivered.guidelines] for delivered in deliveries)
            others = map(self._irrelevant, tasks, given)
            return [shrinkable(lambda lines: Contribution(as_text(lines)), irrelevant) for irrelevant in others]
        return [
            replace(shrinkable(_given, delivered.guidelines), was_cut=_is_cut(delivered)) for delivered in deliveries
        ]

    def control(self, condition: str, questions: Sequence[Question]) -> "GuidelineMemory":
        """The `text` control is the whole playbook, with no budget."""
        if condition == "wrong":
            return replace(self, wrong=True)
        return replace(self, delivery=DeliveryOptions(select="all", budget=10**9))

    def _irrelevant(self, task: str, given: Sequence[str]) -> list[str]:
        others = [guideline for guideline in self.deliverer.playbook.usable() if guideline.id not in given]
        if others and self.deliverer.needs_vectors(self.delivery):
            (cosines,) = self.deliverer.index.cosines([task])
            others.sort(key=lambda guideline: cosines[guideline.id])
        else:
            others = []
        return [*(guideline.line for guideline in others), *islice(cycle(DECOYS), len(given))][: len(given)]


def _given(guidelines: Sequence[Guideline]) -> Contribution:
    ids, text = [guideline.id for guideline in guidelines], as_text([guideline.line for guideline in guidelines])
    return Contribution(text, sources=tuple(ids), labels={"guidelines": ids}, kind="guidelines")


def _is_cut(delivered: Delivered) -> bool:
    return "budget" in delivered.reasons.values()
