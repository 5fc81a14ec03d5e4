"""A fact store as a `MemorySource`: its adapter and its searchable layer together."""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from agentmem_compilers.facts.answerer import Answerer
from agentmem_compilers.facts.conversations.keeping import store_queued
from agentmem_compilers.facts.options import FactOptions
from agentmem_compilers.facts.recall.hits import Recollection, as_text
from agentmem_compilers.facts.recall.prompting import Asking, for_prompt
from agentmem_compilers.facts.recall.ranking import FactRetriever
from agentmem_compilers.jobs.usage import Surroundings
from agentmem_compilers.models.request import Baselines, Contribution, Request, Weights, shrinkable
from agentmem_compilers.progress import Note
from agentmem_stores.collection.records import View
from agentmem_stores.errors import InputError
from agentmem_stores.facts.ledger import FactStore
from agentmem_stores.facts.rounds import current_adapter
from agentmem_stores.hashing import content_hash
from agentmem_stores.sources.questions import Question

# What the model gets.
BOTH = "both"  # the adapter and the searchable layer
LAYER = "layer"  # the layer alone, for a server's model that has the adapter already
LEDGER = "ledger"  # a search of every fact, and no adapter
WRONG = "wrong"  # unrelated facts and no adapter, as a control
_DECOY = "The Orrin Hills are the source of the river Tamsel."


@dataclass(frozen=True)
class FactMemory:
    """A store as a memory for requests. `mode` says what the model gets."""

    store: FactStore
    retriever: FactRetriever
    answerer: Answerer
    usage: FactOptions
    view: View
    mode: str
    is_beside_compiled: bool
    budget: int | None

    @classmethod
    def open(cls, usage: FactOptions, surroundings: Surroundings, stack: ExitStack) -> "FactMemory":
        assert usage.facts
        path, view, runtime = Path(usage.facts), surroundings.view, surroundings.runtime
        store, models = stack.enter_context(FactStore(path)), runtime.settings
        if view.is_filtered:
            raise InputError("--where filters documents, and cannot be used with --facts")
        # The adapter knows only the present, and a server's model may lack the facts that the store's model knew.
        mode = LEDGER if usage.as_of or usage.no_adapter else BOTH
        if not models.is_local and mode == BOTH:
            mode = LAYER if models.allow_model_mismatch else LEDGER
            if mode == LEDGER and store.model():
                runtime.progress(
                    Note(f"the reading model is not known to be {path}'s, so the whole ledger is searched")
                )
        answerer = Answerer(store, runtime)
        if mode == BOTH:
            current_adapter(store)  # a damaged adapter is refused before a model loads
        retriever = FactRetriever(store, runtime)
        return cls(store, retriever, answerer, usage, view, mode, surroundings.has_compiled, surroundings.budget)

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
        if self.mode != WRONG:
            weights = self.answerer.weights if self.mode == BOTH else None
            return [shrinkable(partial(_contribution, weights), found) for found in chosen]
        views = [self.view.narrowed(question.scope) for question in questions]
        with self.store.reading():
            visible = {view: self.store.visible(view, self.usage.moment or self.store.now()) for view in {*views}}
            rows = zip(questions, views, chosen, strict=True)
            others = [self._wrong_facts(question.text, visible[view], found) for question, view, found in rows]
        return [shrinkable(lambda kept: Contribution(context="\n".join(kept)), texts) for texts in others]

    def recollect(self, questions: Sequence[Question]) -> list[list[Recollection]]:
        """Return the facts and exchanges for each question. The last are the first to go under a budget."""
        retriever, texts = self.retriever, [question.text for question in questions]
        views = [self.view.narrowed(question.scope) for question in questions]
        askings = [Asking(q.text, {turn.content.strip() for turn in q.messages}, self.budget) for q in questions]
        vectors = retriever.embed(texts)
        with self.store.reading():  # a fact that has just left the layer must meet the adapter that holds it
            if self.mode == BOTH:
                self.answerer.refresh()
            seen = retriever.visibility(self.view, self.usage, is_layer=self.mode in (BOTH, LAYER))
            return [
                for_prompt(retriever, asking, vector, replace(seen, view=view), self.usage)
                for asking, vector, view in zip(askings, vectors, views, strict=True)
            ]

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
    part = Contribution(context=as_text(found), sources=sources, labels=labels, weights=weights, kind="facts")
    return replace(part, is_aside=any(item.is_personal or item.is_unasked for item in found))
