"""All that a store has on a question: its facts, its exchanges, what is linked to those, and the profile."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import cached_property

from agentmem_compilers.facts.options import FactOptions
from agentmem_compilers.facts.recall.candidates import (
    TURN_WORD_WEIGHT,
    find_exchanges,
    find_facts,
    rated,
    reaches_floor,
    recollected,
    relevant,
    respelled,
)
from agentmem_compilers.facts.recall.hits import Recollection
from agentmem_compilers.facts.recall.links import Linker, change_direction, is_surely_linked
from agentmem_compilers.models.embedding.calibration import Calibration
from agentmem_compilers.models.retriever import Retriever
from agentmem_compilers.models.runtime import Runtime
from agentmem_stores.artifact import Array
from agentmem_stores.collection.reading import WORD_WEIGHT
from agentmem_stores.collection.records import View
from agentmem_stores.facts.ledger import FactStore, Visibility
from agentmem_stores.facts.records import LedgerEntry, profile_mark, vital_words

_SEEDS = 3  # the best hits, whose links are looked for
_FIRST_LINKS = 2  # the links that a budget keeps before the second hit
_LINKS = 4  # the links that it keeps before the third
_PROFILE_BEFORE_HITS = 8  # the facts of the profile that it keeps before any hit
_GUESSES_A_WORD = 8  # the unmarked facts that one vital word, such as "allergy", may put in the profile
_TURN_ALLOWANCE = 0.1  # a turn says several things at once, and so is further from a question than a fact is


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
        _ = self._change

    def visibility(self, view: View, usage: FactOptions, *, is_layer: bool = False) -> Visibility:
        return Visibility(view, usage.moment or self.store.now(), is_layer, is_past=bool(usage.as_of))

    def for_prompt(self, text: str, vector: Array, visibility: Visibility, usage: FactOptions) -> list[Recollection]:
        """Return what a prompt should show for a question. The last items are the first to go under a budget."""
        found = self._facts_and_exchanges(text, vector, visibility, usage)
        standing = _standing(self.store.profile_entries(visibility))
        if not found and not standing:
            return []
        linker = self._linker(text, vector, visibility)
        profile = recollected(self.store, {entry.key: 0.0 for entry in standing}, vector, 0)
        updates = {fact.key: link for fact in profile for link in linker.sure_update(fact)}
        links = linker.links(found[:_SEEDS])
        asked = {item.key for item in (*found, *links, *updates.values())} | updates.keys()
        profile = [replace(fact, is_unasked=fact.key not in asked) for fact in profile]

        # An item keeps its first position, so this puts the strongest links among the first hits.
        ranked = _distinct(
            [*found[:1], *links[:_FIRST_LINKS], *found[:2], *links[:_LINKS], *found, *links], set(), self._scale
        )
        ranked = [item for item in ranked if all(item.key != fact.key for fact in profile)]
        if not usage.link_count:
            surplus = {item.key for item in [item for item in ranked if item.entry][usage.fact_count :]}
            ranked = [item for item in ranked if item.key not in surplus]
        ranked = ranked[: max(len(found) + usage.link_count, usage.fact_count)]

        first, rest = ranked[: 1 + _FIRST_LINKS], ranked[1 + _FIRST_LINKS :]
        ordered = [*profile[:_PROFILE_BEFORE_HITS], *first, *profile[_PROFILE_BEFORE_HITS:], *updates.values(), *rest]
        return _distinct(ordered, {link.key for link in links}, self._scale)

    def best_hits(
        self, text: str, vector: Array, count: int, visibility: Visibility, word_weight: float | None = None
    ) -> list[Recollection]:
        """Return the best hits. The first few carry the related facts and turns in `linked`."""
        store, depth = self.store, self.depth(count)
        weights = (WORD_WEIGHT, TURN_WORD_WEIGHT) if word_weight is None else (word_weight, word_weight)
        found = find_facts(store, text, vector, depth, visibility, weights[0])
        found += find_exchanges(store, text, vector, self._scale, depth, visibility, weights[1])
        hits = self.reranked(text, sorted(found, key=lambda hit: (-hit.score, -hit.key))[:depth])[:count]
        for place, hit in enumerate(hits[:_SEEDS]):
            links = sorted(self._linker(text, vector, visibility).links([hit])[:_LINKS], key=lambda link: link.time)
            hits[place] = replace(hit, linked=links)
        return hits

    def search_layer(
        self, texts: Sequence[str], count: int, views: Sequence[View], word_weight: float | None
    ) -> list[list[Recollection]]:
        """Return the best hits for each text, among the turns and the searchable layer.

        A fact is reported under its id in the layer, which tells apart facts that share an id.
        """
        store, vectors, found = self.store, self.embed(texts), []
        with store.reading():
            for text, vector, view in zip(texts, vectors, views, strict=True):
                hits = self.best_hits(text, vector, count, Visibility(view, store.now(), is_layer=True), word_weight)
                found.append([replace(hit, id=store.listed_id(hit.key) or hit.id) for hit in hits])
        return found

    def _facts_and_exchanges(
        self, text: str, vector: Array, visibility: Visibility, usage: FactOptions
    ) -> list[Recollection]:
        candidates = find_facts(self.store, text, vector, usage.fact_count, replace(visibility, with_known=True))
        candidates = rated(candidates, vector, self._scale)
        question = respelled(self.store, self, text, candidates)
        facts = relevant(self.store, question, candidates, usage, is_layer=visibility.is_layer)
        depth = self.depth(usage.max_turns) if usage.max_turns else 0
        exchanges = rated(find_exchanges(self.store, text, vector, self._scale, depth, visibility), vector, self._scale)
        near = [item for item in exchanges if reaches_floor(item, usage, _TURN_ALLOWANCE)]
        return _interleaved(facts, self.reranked(text, near)[: usage.max_turns])

    def _require_records(self) -> None:
        """A fact store may be empty, because the model may already know every fact that it was given."""

    def _can_find(self, view: View) -> bool:
        return bool(self.store.count(view) or self.store.turns.are_in(view))

    def _load_index(self) -> None:
        """A fact store is searched through its ledger, and not through an index."""

    def _linker(self, text: str, vector: Array, visibility: Visibility) -> Linker:
        return Linker(self.store, visibility, self._scale, self._change, text, vector)


def _standing(profile: Sequence[LedgerEntry]) -> list[LedgerEntry]:
    """Return the profile's facts in the order in which a budget keeps them: the marked ones first, newest first.

    Those that are there on a guess follow, oldest first, so that none pushes out another. Only the first few for each
    vital word are taken, so that much talk of one thing neither fills the prompt nor keeps another thing out.
    """
    marked = [entry for entry in reversed(profile) if profile_mark(entry.fact)]
    guessed, taken = dict[str, LedgerEntry](), Counter[str]()
    for entry in (entry for entry in profile if not profile_mark(entry.fact)):
        words = vital_words(entry.fact.text)
        if entry.fact.text in guessed:
            guessed[entry.fact.text] = entry
        elif any(taken[word] < _GUESSES_A_WORD for word in words):
            guessed[entry.fact.text] = entry
            taken.update(words)
    return [*marked, *guessed.values()]


def _interleaved(facts: Sequence[Recollection], exchanges: Sequence[Recollection]) -> list[Recollection]:
    """Merge two lists by relevance, while each keeps its order."""
    lists, merged = [[*facts], [*exchanges]], []
    while remaining := [items for items in lists if items]:
        merged.append(max(remaining, key=lambda items: items[0].relevance).pop(0))
    return merged


def _distinct(items: Iterable[Recollection], linked: set[int], scale: Calibration) -> list[Recollection]:
    """Drop repeats, and mark the items that are linked to others.

    An item keeps its first position. Words that were said twice are shown once, with their later date.
    """
    kept: dict[tuple[str | None, str], Recollection] = {}
    keys: set[int] = set()
    for item in items:
        words = item.scope, item.text.removeprefix("user: ")
        if item.key not in keys and (words not in kept or item.time > kept[words].time):
            kept[words] = item
        keys.add(item.key)
    shown = [*kept.values()]
    for place, item in enumerate(shown):
        if item.key in linked or any(is_surely_linked(item, other, scale) for other in shown[:place]):
            shown[place] = replace(item, is_linked=True)
    return shown
