"""All that a store has on a question: its facts, its exchanges, what is linked to those, and the profile."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import replace

from agentmem_compilers.facts.conversations.adding import store_queued
from agentmem_compilers.facts.conversations.finding import TURN_WORD_WEIGHT, find_exchanges
from agentmem_compilers.facts.links import SURELY_LINKED, Linker, change_direction
from agentmem_compilers.facts.recall import find_facts, recollected, relevant, respelled
from agentmem_compilers.facts.recollection import Recollection
from agentmem_compilers.facts.settings import RecallSettings
from agentmem_compilers.models.retriever import Retriever
from agentmem_stores.artifact import Array
from agentmem_stores.collection.reading import WORD_WEIGHT
from agentmem_stores.collection.records import View
from agentmem_stores.facts.ledger import FactStore, Visibility
from agentmem_stores.facts.records import LedgerEntry, profile_mark, vital_words

_SEEDS, _LINKS, _FIRST_LINKS = 3, 4, 2
_GUESSES_A_WORD, _PROFILE_BEFORE_HITS = 8, 8
_TURN_ALLOWANCE = 0.1  # a turn says several things at once, and so is further from a question than a fact is


class Recaller:
    """Searches a store. Call it inside the store's `reading` block, with a `vector` from `retriever.embed`."""

    def __init__(self, store: FactStore, retriever: Retriever) -> None:
        self.store, self.retriever = store, retriever

    def for_prompt(
        self, text: str, vector: Array, visibility: Visibility, settings: RecallSettings
    ) -> list[Recollection]:
        """Return what a prompt should show for a question. The last items are the first to go under a budget."""
        store, retriever = self.store, self.retriever
        candidates = find_facts(store, text, vector, settings.count, visibility)
        facts = relevant(store, respelled(store, retriever, text, candidates), candidates, settings)
        exchanges = find_exchanges(store, text, vector, settings.turns and retriever.depth(settings.turns), visibility)
        exchanges = retriever.reranked(
            text, [item for item in exchanges if item.cosine >= settings.floor - _TURN_ALLOWANCE]
        )
        found = _interleaved(facts, exchanges[: settings.turns])
        standing = _standing(store.profile_entries(visibility))
        if not found and not standing:
            return []
        linker = self._linker(text, vector, visibility)
        profile = recollected(store, {entry.key: 0.0 for entry in standing}, vector, 0)
        updates = {fact.key: link for fact in profile for link in linker.sure_update(fact)}
        links = linker.links(found[:_SEEDS])
        asked = {item.key for item in (*found, *links, *updates.values())} | updates.keys()
        profile = [replace(fact, is_unasked=fact.key not in asked) for fact in profile]
        ranked = _distinct([*found[:1], *links[:_FIRST_LINKS], *found[:2], *links[:_LINKS], *found, *links], set())
        ranked = [item for item in ranked if all(item.key != fact.key for fact in profile)]
        if not settings.links:
            surplus = {item.key for item in [item for item in ranked if item.entry][settings.count :]}
            ranked = [item for item in ranked if item.key not in surplus]
        ranked = ranked[: max(len(found) + settings.links, settings.count)]
        first, rest = ranked[: 1 + _FIRST_LINKS], ranked[1 + _FIRST_LINKS :]
        ordered = [*profile[:_PROFILE_BEFORE_HITS], *first, *profile[_PROFILE_BEFORE_HITS:], *updates.values(), *rest]
        return _distinct(ordered, {link.key for link in links})

    def search(
        self, text: str, vector: Array, count: int, visibility: Visibility, word_weight: float | None = None
    ) -> list[Recollection]:
        """Return the best hits. The first few carry the related facts and turns in `linked`."""
        store, depth = self.store, self.retriever.depth(count)
        weights = (WORD_WEIGHT, TURN_WORD_WEIGHT) if word_weight is None else (word_weight, word_weight)
        found = find_facts(store, text, vector, depth, visibility, weights[0])
        found += find_exchanges(store, text, vector, depth, visibility, weights[1])
        hits = self.retriever.reranked(text, sorted(found, key=lambda hit: (-hit.score, -hit.key))[:depth])[:count]
        for place, hit in enumerate(hits[:_SEEDS]):
            links = sorted(self._linker(text, vector, visibility).links([hit])[:_LINKS], key=lambda link: link.time)
            hits[place] = replace(hit, linked=links)
        return hits

    def _linker(self, text: str, vector: Array, visibility: Visibility) -> Linker:
        change = change_direction(self.retriever.runtime.encoder, self.store.space.document_prompt)
        return Linker(self.store, visibility, change, text, vector)


def search_layer(
    store: FactStore,
    retriever: Retriever,
    texts: Sequence[str],
    count: int,
    views: Sequence[View],
    word_weight: float | None,
) -> list[list[Recollection]]:
    """Run `Recaller.search` over the turns and the searchable layer.

    A fact is reported under its id in the layer, which tells apart facts that share an id.
    """
    store_queued(store, retriever.runtime)
    recaller, rows = Recaller(store, retriever), zip(texts, retriever.embed(texts), views, strict=True)
    with store.reading():
        found = [recaller.search(t, v, count, Visibility(view, store.now(), True), word_weight) for t, v, view in rows]
        return [[replace(hit, id=store.listed_id(hit.key) or hit.id) for hit in hits] for hits in found]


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
    """Merge two lists by cosine, while each keeps its order."""
    lists, merged = [[*facts], [*exchanges]], []
    while remaining := [items for items in lists if items]:
        merged.append(max(remaining, key=lambda items: items[0].cosine).pop(0))
    return merged


def _distinct(items: Iterable[Recollection], linked: set[int]) -> list[Recollection]:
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
        if item.key in linked or any(item.vector @ other.vector >= SURELY_LINKED for other in shown[:place]):
            shown[place] = replace(item, is_linked=True)
    return shown
