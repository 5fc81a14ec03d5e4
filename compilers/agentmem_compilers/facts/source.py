"""A fact store as a `MemorySource`: its adapter and its searchable layer together."""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from agentmem_compilers.facts.answerer import Answerer
from agentmem_compilers.facts.conversations.adding import store_queued
from agentmem_compilers.facts.recaller import Recaller
from agentmem_compilers.facts.recollection import Recollection, as_text
from agentmem_compilers.facts.settings import RecallSettings
from agentmem_compilers.models.request import Baselines, Contribution, Request, Weights, shrinkable
from agentmem_compilers.models.retriever import Retriever
from agentmem_compilers.models.runtime import Runtime
from agentmem_compilers.progress import Note
from agentmem_stores.collection.records import View
from agentmem_stores.errors import InputError
from agentmem_stores.facts.ledger import FactStore, Visibility
from agentmem_stores.facts.records import LedgerEntry
from agentmem_stores.facts.rounds import current_adapter
from agentmem_stores.hashing import content_hash
from agentmem_stores.sources.questions import Question

BOTH, LAYER, LEDGER, WRONG = "both", "layer", "ledger", "wrong"
_DECOY = "The Orrin Hills are the source of the river Tamsel."


@dataclass(frozen=True)
class FactMemory:
    """A store as a memory for requests. `mode` says what the model gets.

    `BOTH` gives the adapter and the searchable layer, and `LAYER` the layer alone. `LEDGER` searches every fact for the
    base model, and `WRONG` gives the base model unrelated facts, as a control.
    """

    store: FactStore
    retriever: Retriever
    answerer: Answerer
    settings: RecallSettings
    view: View
    mode: str
    is_beside_compiled: bool = False

    @classmethod
    def open(
        cls, path: Path, settings: RecallSettings, view: View, runtime: Runtime, stack: ExitStack | None = None
    ) -> "FactMemory":
        """Open the store at `path`. It is closed with the `stack`, or else with the runtime."""
        store, models = (stack or runtime).enter_context(FactStore(path)), runtime.settings
        if view.is_filtered:
            raise InputError("--where filters documents, and cannot be used with --facts")
        # The adapter knows only the present, and a server's model may lack the facts that the store's model knew.
        mode = LEDGER if settings.as_of or not settings.adapter else BOTH
        if not models.is_local and mode == BOTH:
            mode = LAYER if models.allow_model_mismatch else LEDGER
            if mode == LEDGER and store.model():
                runtime.progress(
                    Note(f"the reading model is not known to be {path}'s, so the whole ledger is searched")
                )
        answerer = Answerer(store, runtime)
        if mode == BOTH:
            current_adapter(store)  # a damaged adapter is refused before a model loads
        return cls(store, Retriever(store, runtime), answerer, settings, view, mode)

    def prepare(self, questions: Sequence[Question] | None) -> None:
        for question in questions or ():
            self.view.narrowed(question.scope)
        runtime = self.answerer.runtime
        if runtime.settings.is_local:
            self.answerer.check()
        runtime.load_writer()
        self.retriever.load()
        store_queued(self.store, runtime)
        if self.mode == BOTH:
            self.answerer.refresh()

    def contribute(self, requests: Sequence[Request], questions: Sequence[Question]) -> list[Contribution]:
        chosen = self.recollect(questions)
        if self.mode == WRONG:
            views = [self.view.narrowed(question.scope) for question in questions]
            with self.store.reading():
                visible = {
                    view: self.store.visible(view, self.settings.moment or self.store.now()) for view in {*views}
                }
                rows = zip(questions, views, chosen, strict=True)
                others = [self._wrong_facts(question.text, visible[view], found) for question, view, found in rows]
            return [shrinkable(lambda kept: Contribution(context="\n".join(kept)), texts) for texts in others]
        weights = self.answerer.weights if self.mode == BOTH else None
        return [shrinkable(partial(_contribution, weights), entries) for entries in chosen]

    def recall(self, questions: Sequence[Question]) -> list[list[LedgerEntry]]:
        """Return the facts that bear on each question, best first."""
        return [[item.entry for item in found if item.entry] for found in self.recollect(questions)]

    def recollect(self, questions: Sequence[Question]) -> list[list[Recollection]]:
        """Return the facts and exchanges for each question. The last are the first to go under a budget."""
        store, settings, recaller = self.store, self.settings, Recaller(self.store, self.retriever)
        texts = [question.text for question in questions]
        views = [self.view.narrowed(question.scope) for question in questions]
        vectors = self.retriever.embed(texts)
        with store.reading():  # a fact that has just left the layer must meet the adapter that holds it
            if self.mode == BOTH:
                self.answerer.refresh()
            when = (settings.moment or store.now(), self.mode in (BOTH, LAYER), bool(settings.as_of))
            rows = zip(texts, vectors, views, strict=True)
            return [recaller.for_prompt(text, vector, Visibility(view, *when), settings) for text, vector, view in rows]

    def control(self, condition: str, questions: Sequence[Question]) -> "FactMemory":
        """Return the `wrong` control, or the `text` control, in which the base model searches the whole ledger."""
        return replace(self, mode=WRONG if condition == "wrong" else LEDGER)

    def baselines(self, questions: Sequence[Question]) -> Baselines:
        """Offer a run without the adapter, which shows what it costs the memories that were trained without it."""
        is_shown = self.is_beside_compiled and self.mode == BOTH and self.answerer.weights
        return Baselines({"no adapter": replace(self, mode=LEDGER)} if is_shown else {})

    def _wrong_facts(self, question: str, keys: Sequence[int], right: Sequence[Recollection]) -> list[str]:
        """Pick as many facts as the question would get, but from elsewhere in the ledger."""
        count, taken = max(1, len(right)), {entry.key for entry in right}
        start = int(content_hash(question)[:8], 16) % max(1, len(keys))
        around = dict.fromkeys(keys[(start + step) % len(keys)] for step in range(min(len(keys), 2 * count)))
        others = self.store.entries_of([key for key in around if key not in taken][:count])
        return [entry.fact.text for entry in others.values()] or [_DECOY]


def _contribution(weights: Weights | None, found: Sequence[Recollection]) -> Contribution:
    labels = {"facts": [item.id for item in found if item.entry]}
    labels |= {"turns": turns} if (turns := [item.id for item in found if not item.entry]) else {}
    sources = tuple(item.id for item in found)
    return Contribution(context=as_text(found), sources=sources, labels=labels, weights=weights, kind="facts")
