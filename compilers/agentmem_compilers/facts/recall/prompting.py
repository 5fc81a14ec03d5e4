"""Choosing what a prompt shows for a question: the profile, the facts, and as many exchanges as a budget holds."""

import math
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, replace

from agentmem_compilers.facts.options import FactOptions
from agentmem_compilers.facts.recall.candidates import (
    find_facts,
    rated,
    reaches_floor,
    recollected,
    relevant,
    respelled,
)
from agentmem_compilers.facts.recall.exchanges import ExchangeFinder
from agentmem_compilers.facts.recall.hits import Recollection
from agentmem_compilers.facts.recall.links import is_surely_linked
from agentmem_compilers.facts.recall.profile import standing
from agentmem_compilers.facts.recall.ranking import SEEDS, FactRetriever
from agentmem_compilers.models.embedding.acts import CHATTER
from agentmem_compilers.models.embedding.calibration import Calibration
from agentmem_compilers.models.tokens import estimate_tokens
from agentmem_stores.artifact import Array
from agentmem_stores.collection.chats import Cues
from agentmem_stores.facts.ledger import Visibility
from agentmem_stores.sources.conversations import USER

DEFAULT_BUDGET = 800  # by `estimate_tokens`, which is about 500 of a model's tokens in English
_FRAME_TOKENS = 18  # the tags and the header
_DATE_TOKENS = 13
_LEAST_TOKENS = 25  # few exchanges are shorter
_MOST_EXCHANGES = 1000
_FIRST_LINKS = 2  # the links that a budget keeps before the second hit
_LINKS = 4  # the links that it keeps before the third
_HITS_A_PLACE = 5  # for so many hits, one more goes before the links
_PROFILE_BEFORE_HITS = 8  # the facts of the profile that it keeps before any hit
_TURN_ALLOWANCE = 0.1  # a turn says several things at once, and so is further from a question than a fact is
_SHORT_HISTORY = 64  # passages
_FLOOR_A_DOUBLING = 0.045  # the longer a history is, the nearer some passage of it comes to any request by chance
_MOST_DOUBLINGS = 4
_CHATTER_FLOOR = 0.6
_SURELY_CHATTER = 0.7
_REPLY_LEAD = 0.15


@dataclass(frozen=True)
class Asking:
    """`held` are the texts of the request's own turns. `budget` is the number of tokens to fill."""

    text: str
    held: Collection[str] = ()
    budget: int | None = None


def for_prompt(
    retriever: FactRetriever, asking: Asking, vector: Array, visibility: Visibility, usage: FactOptions
) -> list[Recollection]:
    """Return what a prompt should show for a question. The last items are the first to go under a budget."""
    finder = retriever.finder(asking.text, vector, visibility)
    entries = retriever.store.profile_entries(visibility)
    profile = standing(recollected(finder.store, {entry.key: 0.0 for entry in entries}, vector, 0), finder.acts)
    found = _interleaved(_facts(retriever, finder, usage), _exchanges(finder, asking, usage))
    if usage.fact_floor is None:
        found = _unless_small_talk(found, finder)
    if not found and not profile:
        return []
    linker = retriever.linker(finder)
    updates = {fact.key: link for fact in profile for link in linker.sure_update(fact)}
    links = linker.links(found[:SEEDS])
    asked = {item.key for item in (*found, *links, *updates.values())} | updates.keys()
    profile = [replace(fact, is_unasked=fact.key not in asked) for fact in profile]

    # Where many turns are on the topic, nearly all of them are linked, and a link tells less than a hit.
    lead = 1 + len(found) // _HITS_A_PLACE
    # An item keeps its first position, so this puts the strongest links among the first hits.
    ranked = [*found[:lead], *links[:_FIRST_LINKS], *found[: lead + 1], *links[:_LINKS], *found, *links]
    ranked = _distinct(ranked, set(), finder.scale)
    ranked = [item for item in ranked if all(item.key != fact.key for fact in profile)]
    if not usage.link_count:
        surplus = {item.key for item in [item for item in ranked if item.entry][usage.fact_count :]}
        ranked = [item for item in ranked if item.key not in surplus]
    ranked = ranked[: max(len(found) + usage.link_count, usage.fact_count)]

    first, rest = ranked[: 1 + _FIRST_LINKS], ranked[1 + _FIRST_LINKS :]
    ordered = [*profile[:_PROFILE_BEFORE_HITS], *first, *profile[_PROFILE_BEFORE_HITS:], *updates.values(), *rest]
    ordered = [item for item in (_as_said(item, finder) for item in ordered) if not _is_held(item, asking.held)]
    ordered = _distinct(ordered, set(), finder.scale)
    if usage.max_turns is None:
        ordered = _filling(ordered, DEFAULT_BUDGET if asking.budget is None else asking.budget)
    # A request to forget goes before what it names, so that no budget shows that alone.
    requests = linker.requests_to_forget(ordered)
    ordered = [shown for item in ordered for shown in (*requests.get(item.key, ()), item)]
    return _distinct(ordered, {*(link.key for link in links), *requests}, finder.scale)


def _facts(retriever: FactRetriever, finder: ExchangeFinder, usage: FactOptions) -> list[Recollection]:
    store, visibility = finder.store, finder.visibility
    candidates = find_facts(store, finder.text, finder.vector, usage.fact_count, replace(visibility, with_learned=True))
    candidates = rated(candidates, finder.vector, finder.scale)
    question = respelled(store, retriever, finder.text, candidates)
    return relevant(store, question, candidates, usage, is_layer=visibility.is_layer)


def _exchanges(finder: ExchangeFinder, asking: Asking, usage: FactOptions) -> list[Recollection]:
    """Return the exchanges that reach the floor, or none if even the nearest could be that near by chance."""
    fitting = 1 + (DEFAULT_BUDGET if asking.budget is None else asking.budget) // _LEAST_TOKENS
    if not (count := fitting if usage.max_turns is None else usage.max_turns):
        return []
    found = finder.best(min(count + len(asking.held), _MOST_EXCHANGES))
    near = [item for item in found if reaches_floor(item, usage, _TURN_ALLOWANCE) and not _is_held(item, asking.held)]
    size = finder.store.turns.passage_count(finder.visibility.view, _SHORT_HISTORY * 2**_MOST_DOUBLINGS)
    chance = _FLOOR_A_DOUBLING * math.log2(max(1, size / _SHORT_HISTORY)) if usage.fact_floor is None else 0
    if not any(reaches_floor(item, usage, _TURN_ALLOWANCE - chance) for item in near):
        return []
    best = near[:count]
    return best if Cues.of(finder.text).asks_for_reply else [*best[:1], *(_brief(item, finder) for item in best[1:])]


def _brief(item: Recollection, finder: ExchangeFinder) -> Recollection:
    """A reply's passage takes the room of three users' turns, so it stays only if it matches far better."""
    *said, reply = finder.scale.relevance(finder.vector, item.vectors).tolist()
    return item if not said or reply >= max(said) + _REPLY_LEAD else item.without_reply()


def _unless_small_talk(found: Sequence[Recollection], finder: ExchangeFinder) -> list[Recollection]:
    """A lone name can pass for small talk, so a close match that is not small talk itself is still shown."""
    if not found or finder.acts.of([finder.text], [finder.vector]) != [CHATTER]:
        return [*found]
    close = [item for item in found if item.relevance >= _CHATTER_FLOOR]
    scores = finder.acts.scores([item.words for item in close], [item.vector for item in close])
    return [item for item, acts in zip(close, scores, strict=True) if acts[CHATTER] < _SURELY_CHATTER]


def _as_said(item: Recollection, finder: ExchangeFinder) -> Recollection:
    """A fact that a model wrote helps to find its turn, but is often junk. So the prompt gets the user's own words."""
    if not (item.entry and item.entry.turns):
        return item
    turns, view, until = finder.store.turns, finder.visibility.view, finder.visibility.turns_until
    passages = [p for p in turns.passages_of_exchanges(turns.exchanges_behind(item.key), view, until) if p.role == USER]
    if not passages or (item.entry.is_standing and any(item.text in passage.text for passage in passages)):
        return item
    nearest = max(passages, key=lambda passage: (float(passage.vector @ item.vector), passage.key))
    said = Recollection.of_exchange([(turns.by_key([nearest.turn])[nearest.turn], nearest)], item.cosine, item.score)
    return replace(said, relevance=item.relevance, is_unasked=item.is_unasked)


def _is_held(item: Recollection, held: Collection[str]) -> bool:
    if item.entry:
        return bool(item.entry.turns) and any(item.text in text for text in held)
    return all(turn.text in held for turn, _ in item.parts)


def _filling(items: Sequence[Recollection], budget: int) -> list[Recollection]:
    """Leave out the exchanges that do not fit. Facts are limited by their number, and the profile is never left out."""
    kept, days, left = list[Recollection](), set[str](), budget - _FRAME_TOKENS
    for item in items:
        is_dated = not item.is_undated and item.date[:10] not in days
        tokens = estimate_tokens(item.shown) + 1 + _DATE_TOKENS * is_dated
        if item.entry or item.is_unasked or tokens <= left:
            kept.append(item)
            days |= {item.date[:10]} if is_dated else set()
            left -= tokens
    return kept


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
