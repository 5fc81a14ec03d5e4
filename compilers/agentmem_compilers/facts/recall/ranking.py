"""Searching a store's facts and exchanges together."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property

from agentmem_compilers.facts.options import FactOptions
from agentmem_compilers.facts.recall.candidates import find_facts, rated, without_far_learned
from agentmem_compilers.facts.recall.exchanges import TURN_WORD_WEIGHT, ExchangeFinder
from agentmem_compilers.facts.recall.hits import Recollection
from agentmem_compilers.facts.recall.links import Linker, change_direction
from agentmem_compilers.models.embedding.calibration import Calibration
from agentmem_compilers.models.retriever import Retriever
from agentmem_compilers.models.runtime import Runtime
from agentmem_stores.artifact import Array
from agentmem_stores.collection.reading import WORD_WEIGHT
from agentmem_stores.collection.records import View
from agentmem_stores.facts.ledger import FactStore, Visibility

SEEDS = 3  # the best hits, whose links are looked for
_LINKS = 4


class FactRetriever(Retriever):
    """Searches a fact store. Call what takes a `vector`, which `embed` gives, inside the store's `reading` block."""

    def __init__(self, store: FactStore, runtime: Runtime) -> None:
        self.store = store
        super().__init__(store, runtime)

    @cached_property
    def _scale(self) -> Calibration:
        return self.runtime.calibration(self.store.space)

    @cached_property
    def _change(self) -> Array:
        return change_direction(self.runtime.encoder, self.store.space.document_prompt, self._scale)

    def load(self) -> None:
        super().load()
        _ = self._change, self.runtime.acts(self.store.space)

    def visibility(self, view: View, usage: FactOptions, *, is_layer: bool = False) -> Visibility:
        return Visibility(view, usage.moment or self.store.now(), is_layer, is_past=bool(usage.as_of))

    def finder(self, text: str, vector: Array, visibility: Visibility) -> ExchangeFinder:
        return ExchangeFinder(self.store, self._scale, self.runtime.acts(self.store.space), text, vector, visibility)

    def linker(self, finder: ExchangeFinder) -> Linker:
        return Linker(finder, self._change)

    def best_hits(
        self, text: str, vector: Array, count: int, visibility: Visibility, word_weight: float | None = None
    ) -> list[Recollection]:
        """Return the best hits. The first few carry the related facts and turns in `linked`."""
        store, finder = self.store, self.finder(text, vector, visibility)
        weights = (WORD_WEIGHT, TURN_WORD_WEIGHT) if word_weight is None else (word_weight, word_weight)
        found = find_facts(store, text, vector, count, replace(visibility, with_learned=True), weights[0])
        if visibility.is_layer:
            found = without_far_learned(rated(found, vector, self._scale))
        found.sort(key=lambda hit: -hit.key)
        exchanges = finder.best(count, weights[1])
        # A sentence that was taken word for word would only repeat its turn.
        said = {turn.id: passage.text for item in exchanges for turn, passage in item.parts}
        found = [fact for fact in found if not any(fact.text in said.get(id, "") for id in fact.turns)]
        hits = sorted([*found, *exchanges], key=lambda hit: -hit.score)[:count]
        for place, hit in enumerate(hits[:SEEDS]):
            links = sorted(self.linker(finder).links([hit])[:_LINKS], key=lambda link: link.time)
            hits[place] = replace(hit, linked=links)
        return hits

    def search_layer(
        self, texts: Sequence[str], count: int, views: Sequence[View], word_weight: float | None
    ) -> list[list[Recollection]]:
        """Return the best hits for each text, among the turns, the searchable layer and the facts that come back.

        A fact is reported under its id in the layer, which tells apart facts that share an id.
        """
        store, vectors, found = self.store, self.embed(texts), []
        with store.reading():
            for text, vector, view in zip(texts, vectors, views, strict=True):
                hits = self.best_hits(text, vector, count, Visibility(view, store.now(), is_layer=True), word_weight)
                found.append([replace(hit, id=store.listed_id(hit.key) or hit.id) for hit in hits])
        return found

    def _require_records(self) -> None:
        """A fact store may be empty, because the model may already know every fact that it was given."""

    def _can_find(self, view: View) -> bool:
        return bool(self.store.count(view) or self.store.turns.are_in(view))

    def _load_index(self) -> None:
        """A fact store is searched through its ledger, and not through an index."""
