"""A fact store as a `Memory`: its adapter and its searchable layer together."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from agentmem_compilers.lifecycle.answerer import Answerer
from agentmem_compilers.lifecycle.recall import from_layer, from_ledger, relevant, respelled
from agentmem_compilers.lifecycle.settings import RecallSettings
from agentmem_compilers.models.memory import Contribution, Request
from agentmem_compilers.models.retriever import Retriever
from agentmem_compilers.models.runtime import Runtime
from agentmem_compilers.progress import Note
from agentmem_stores.collection.records import View
from agentmem_stores.errors import InputError
from agentmem_stores.facts.adapters import current_adapter
from agentmem_stores.facts.ledger import FactStore
from agentmem_stores.facts.records import Entry
from agentmem_stores.hashing import content_hash
from agentmem_stores.sources.questions import Question

BOTH, LAYER, LEDGER, WRONG = "both", "layer", "ledger", "wrong"
_DECOY = "The Orrin Hills are the source of the river Tamsel."


@dataclass(frozen=True)
class FactMemory:
    """`way` is the adapter and the layer, the layer alone, or with the base model the ledger or the wrong facts."""

    store: FactStore
    retriever: Retriever
    answerer: Answerer
    settings: RecallSettings
    view: View
    way: str

    @classmethod
    def open(cls, path: Path, settings: RecallSettings, view: View, runtime: Runtime) -> "FactMemory":
        store, models = runtime.enter_context(FactStore(path)), runtime.settings
        if view.where:
            raise InputError("--where filters documents, and cannot be used with --facts")
        # The adapter knows only the present, and a server's model may know nothing of what ours did.
        way = LEDGER if settings.as_of else BOTH
        if models.base_url and way == BOTH:
            way = LAYER if models.allow_model_mismatch else LEDGER
            if way == LEDGER and store.model():
                runtime.progress(
                    Note(f"the server's model is not known to be {path}'s, so the whole ledger is searched")
                )
        answerer = Answerer(store, runtime)
        if way == BOTH:
            current_adapter(store)  # a damaged one is refused before a model loads
        return cls(store, Retriever(store, runtime), answerer, settings, view, way)

    def prepare(self, questions: Sequence[Question] | None) -> None:
        for question in questions or ():
            self.view.narrowed(question.scope)
        runtime = self.answerer.runtime
        if not runtime.settings.base_url:
            self.answerer.check()
        _ = runtime.writer  # first, so that GPUs are taken in one order
        self.retriever.load()
        if self.way == BOTH:
            self.answerer.refresh()

    def contribute(self, requests: Sequence[Request], questions: Sequence[Question]) -> list[Contribution]:
        store, count = self.store, self.settings.count
        texts, views = [own.question for own in requests], [self.view.narrowed(own.scope) for own in questions]
        vectors = self.retriever.embed(texts)
        with store.reading():  # a fact that has just left the layer must meet the adapter that holds it
            moment = self.settings.moment or store.now()
            if self.way == BOTH:
                self.answerer.refresh()
            if self.way in (BOTH, LAYER):
                found = from_layer(store, self.retriever, texts, vectors, views, count)
            else:
                found = from_ledger(store, texts, vectors, views, count, moment)
            chosen = [
                relevant(store, respelled(store, self.retriever, text, own), own, self.settings)
                for text, own in zip(texts, found, strict=True)
            ]
            if self.way == WRONG:
                visible = {view: store.visible(view, moment) for view in set(views)}
                rows = zip(texts, views, chosen, strict=True)
                return [Contribution(context=self._others(text, visible[view], own)) for text, view, own in rows]
        weights = self.answerer.adapter if self.way == BOTH else None
        return [
            Contribution(
                context="\n".join(entry.fact.text for entry in entries),
                sources=(ids := tuple(entry.id for entry in entries)),
                labels={"facts": list(ids)},
                weights=weights,
            )
            for entries in chosen
        ]

    def control(self, condition: str, questions: Sequence[Question]) -> "FactMemory":
        """The `text` control is a store that kept everything, read by the base model."""
        return replace(self, way=WRONG if condition == "wrong" else LEDGER)

    def _others(self, question: str, keys: Sequence[int], right: Sequence[Entry]) -> str:
        """As many facts as the question would get, from elsewhere in the ledger."""
        count, taken = max(1, len(right)), {entry.key for entry in right}
        start = int(content_hash(question)[:8], 16) % max(1, len(keys))
        around = dict.fromkeys(keys[(start + step) % len(keys)] for step in range(min(len(keys), 2 * count)))
        others = self.store.entries_of([key for key in around if key not in taken][:count])
        return "\n".join(entry.fact.text for entry in others.values()) or _DECOY
