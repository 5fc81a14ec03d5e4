"""Which facts and turns bear on each other.

An update seldom repeats its topic, so a question finds the old statement and misses the new one. No small model can be
trusted to hide the old one. So both are shown: a wrong link costs a few tokens, and a wrong supersession loses a fact.

A later statement c is linked to one that was found, s, for the question q if

    c . (s + q / 2 + change) >= 0.2

where `change` is the unit direction in which the encoder moves a sentence that reports a change. Vectors and cosines
are on the scale of `calibration.py`.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cache
from typing import TYPE_CHECKING

from agentmem_compilers.facts import english
from agentmem_compilers.facts.recall.candidates import is_about_another, rated, recollected
from agentmem_compilers.facts.recall.exchanges import ExchangeFinder
from agentmem_compilers.facts.recall.hits import Recollection
from agentmem_compilers.models.embedding.acts import FORGET, INSTRUCTION, QUESTION, STATEMENT
from agentmem_compilers.models.embedding.calibration import Calibration, unit
from agentmem_stores.artifact import Array
from agentmem_stores.collection.records import View

if TYPE_CHECKING:
    from agentmem_compilers.models.embedding.encoder import Encoder

LINKED = 0.2
SURELY_LINKED = 0.65  # two statements this close bear on each other, whatever the question
_QUESTION_SHARE = 0.5
_BEHIND_THE_BEST_SHARE = 0.5  # a link loses this share of what its seed trails the best hit by
_CANDIDATES = 16
_REQUESTS_TO_FORGET = 32  # the turns that are most like one, which are then looked at
_NAMED = 0.3  # a request to forget that is this near to a statement may be about it
_SURE_LEAD = 0.5
_STATES_AND_CHANGES = (
    ("I use the blue one.", "I switched to the green one last week."),
    ("We have one.", "We finally got rid of it."),
    ("I do that every week.", "I gave it up a month ago."),
    ("It is on the first day.", "It has been moved, and is now on another day."),
    ("She is there.", "She left, and has just started somewhere else."),
    ("It costs that much.", "They raised it, so it is more from now on."),
    ("I have the small one.", "Replaced the old one with a new one yesterday."),
    ("He does that.", "He stopped, and no longer does that."),
)


def change_direction(encoder: "Encoder", prompt: str, scale: Calibration) -> Array:
    """Return the unit vector [width] along which the encoder moves a sentence that reports a change."""
    states, changes = (
        scale.documents(encoder.documents(texts, prompt)) for texts in zip(*_STATES_AND_CHANGES, strict=True)
    )
    return unit((changes - states).mean(axis=0))


def is_surely_linked(item: Recollection, other: Recollection, scale: Calibration) -> bool:
    return bool(scale.likeness(item.vector, other.vector) >= SURELY_LINKED)


def _may_instruct(scores: dict[str, float]) -> bool:
    return max(scores[STATEMENT], scores[QUESTION]) - scores[INSTRUCTION] < _SURE_LEAD


class Linker:
    """Finds the links for one question, inside the store's `reading` block. Links never cross scopes."""

    def __init__(self, finder: ExchangeFinder, change: Array) -> None:
        self._finder, self._change = finder, change
        self._store, self._visibility, self._scale = finder.store, finder.visibility, finder.scale
        self._question, self._vector = finder.text, finder.vector
        self._has_turns = cache(finder.store.turns.are_in)

    def links(self, found: Sequence[Recollection]) -> list[Recollection]:
        """Return what is linked to any of `found`, which come best first.

        A link's `score` is its strength. The newest sure update comes first, and then the strongest links.
        """
        strongest: dict[int, Recollection] = {}
        for seed in found:
            behind = _BEHIND_THE_BEST_SHARE * max(0, found[0].relevance - seed.relevance)
            for link in self._links(seed, _QUESTION_SHARE):
                if (score := link.score - behind) >= LINKED and score > getattr(strongest.get(link.key), "score", 0):
                    strongest[link.key] = replace(link, score=score, is_linked=True)
        links = sorted(strongest.values(), key=lambda link: -link.score)
        # If a value has changed many times, the budget must not cut its newest version.
        sure = [link for link in links if is_surely_linked(link, found[0], self._scale) and link.time > found[0].time]
        newest = max(sure, key=lambda link: link.time, default=None)
        return sorted(links, key=lambda link: link is not newest)

    def sure_update(self, seed: Recollection) -> list[Recollection]:
        """Return the strongest later link, if it is strong whatever the question, as a list of at most one."""
        later = [link for link in self._links(seed, 0) if link.time > seed.time and link.score >= SURELY_LINKED]
        if seed.is_instruction:  # a later turn on its topic changes it only by instructing too
            scores = self._finder.acts.scores([link.words for link in later], [link.vector for link in later])
            later = [link for link, acts in zip(later, scores, strict=True) if _may_instruct(acts)]
        return sorted(later, key=lambda link: -link.score)[:1]

    def requests_to_forget(self, found: Sequence[Recollection]) -> dict[int, list[Recollection]]:
        """Return, by the key of each of `found`, the later requests to forget that come next or are near it."""
        acts, turns = self._finder.acts, self._store.turns
        if not any(item.is_personal for item in found) or not self._has_turns(self._visibility.view):
            return {}
        near = self._finder.user_passages(acts.typical[FORGET], _REQUESTS_TO_FORGET)
        kinds = acts.of([item.words for item in near], [item.vector for item in near])
        named = defaultdict[int, list[Recollection]](list)
        for request in (item for item, act in zip(near, kinds, strict=True) if act == FORGET):
            before = {turn.id for turn in turns.exchange_before(request.key)}
            for item in (item for item in found if item.scope == request.scope and item.time < request.time):
                if before & {*item.turns} or self._scale.likeness(item.vector, request.vector) >= _NAMED:
                    named[item.key].append(replace(request, is_linked=True))
        return named

    def _links(self, seed: Recollection, question_share: float) -> Iterator[Recollection]:
        rivals, scale = self._store.rivals(seed.key, self._visibility) if seed.entry else [], self._scale
        query = scale.documents(seed.vector) + question_share * scale.queries(self._vector) + self._change
        for other in self._near(seed, query, rivals):
            if other.key == seed.key or other.scope != seed.scope or {*other.turns} & {*seed.turns}:
                continue
            cosine = float(scale.likeness(other.vector, seed.vector))
            if not (seed.is_personal or other.is_personal):
                is_alike = cosine >= SURELY_LINKED and self._has_same_subject(seed, other)
                if other.time > seed.time and (other.key in rivals or is_alike):
                    yield replace(other, score=max(cosine, SURELY_LINKED))
            elif other.time > seed.time:
                score = cosine + question_share * other.relevance + self._changedness(other)
                yield replace(other, score=max(score, LINKED) if other.key in rivals else score)
            elif other.key in rivals or cosine + self._changedness(seed) >= SURELY_LINKED:
                yield replace(other, score=(LINKED + cosine) / 2)  # what was once true matters less

    def _changedness(self, item: Recollection) -> float:
        return float(self._scale.documents(item.vector) @ self._change / self._scale.gain)

    def _near(self, seed: Recollection, query: Array, rivals: Sequence[int]) -> list[Recollection]:
        visibility = replace(self._visibility, view=View(seed.scope))
        keys = [*self._store.nearest_facts(query, _CANDIDATES, visibility), *rivals]
        near = recollected(self._store, dict.fromkeys(keys, 0.0), self._vector, 0)
        if self._has_turns(visibility.view):
            near += replace(self._finder, visibility=visibility).user_passages(query, _CANDIDATES)
        return rated(
            [other for other in near if self._visibility.view.admits(other.metadata)], self._vector, self._scale
        )

    def _has_same_subject(self, seed: Recollection, other: Recollection) -> bool:
        """Compare by names, since statements about different counties or firms look alike to an encoder."""
        assert other.entry
        names = [english.names(item.text) for item in (seed, other)]
        is_shared = bool(names[0] & names[1] & set(english.content(self._question))) or not all(names)
        return is_shared and not is_about_another(other.entry.fact, self._question)
