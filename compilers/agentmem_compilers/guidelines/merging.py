"""Grouping findings that say the same, and pairing those that say the opposite. Their order makes no difference."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import combinations

from agentmem_stores.guidelines.records import MINED, Finding
from agentmem_stores.guidelines.wording import (
    SAME_SUBJECT,
    is_near_duplicate,
    is_opposite,
    overlap,
    subject,
    takes_other_side,
)

_SAME_TRIGGER, _MAX_CANDIDATES = 0.5, 200


def group(findings: Sequence[Finding], links: Iterable[tuple[str, str]]) -> list[list[Finding]]:
    """`findings` come best first. Each joins the first group whose leader it repeats, so A~B~C cannot chain."""
    places = {finding.key: place for place, finding in enumerate(findings)}
    alike: defaultdict[int, set[int]] = defaultdict(set)
    for one, other in links:
        if one in places and other in places:
            alike[max(places[one], places[other])].add(min(places[one], places[other]))
    for earlier, later in _similar(findings):
        if is_near_duplicate(findings[earlier].text, findings[later].text) and _same_case(
            findings[earlier], findings[later]
        ):
            alike[later].add(earlier)
    groups: dict[int, list[Finding]] = {}
    for place, finding in enumerate(findings):
        leaders = (own for own in sorted(alike[place]) if own in groups)
        leader = next((own for own in leaders if not takes_other_side(findings[own].text, finding.text)), place)
        groups.setdefault(leader, []).append(finding)
    return list(groups.values())


def conflicts(leaders: Sequence[Finding]) -> Mapping[int, set[int]]:
    """By place in `leaders`. Opposite advice for two different cases is no conflict."""
    pairs = [
        (one, other)
        for one, other in _similar(leaders)
        if is_opposite(leaders[one].text, leaders[other].text) and _same_case(leaders[one], leaders[other], vague=True)
    ]
    sides: defaultdict[str, list[tuple[int, str]]] = defaultdict(list)
    for place, finding in enumerate(leaders):
        for about, side in finding.stances:
            sides[about].append((place, side))
    for own in sides.values():
        pairs += [(one, other) for (one, a), (other, b) in combinations(own[:_MAX_CANDIDATES], 2) if a != b]
    found: defaultdict[int, set[int]] = defaultdict(set)
    for one, other in pairs:
        found[one].add(other)
        found[other].add(one)
    return found


def _same_case(one: Finding, other: Finding, *, vague: bool = False) -> bool:
    """With `vague`, advice that names no trigger applies to every case."""
    a, b = subject(one.trigger), subject(other.trigger)
    return overlap(a, b) >= _SAME_TRIGGER or (vague and not (a and b))


def _similar(findings: Sequence[Finding]) -> Iterator[tuple[int, int]]:
    """Pairs (earlier, later) that may overlap enough: any two that do share one of their rarest stems.

    Mined findings share templates, and are grouped by what they were mined from instead.
    """
    subjects = {place: subject(own.text) for place, own in enumerate(findings) if own.origin != MINED}
    frequency = Counter(stem for stems in subjects.values() for stem in stems)
    holders: defaultdict[str, list[int]] = defaultdict(list)
    for place, stems in subjects.items():
        rarest = sorted(stems, key=lambda stem: (frequency[stem], stem))[
            : len(stems) - math.ceil(SAME_SUBJECT * len(stems)) + 1
        ]
        yield from (
            (earlier, place) for earlier in sorted({p for stem in rarest for p in holders[stem][:_MAX_CANDIDATES]})
        )
        for stem in rarest:
            holders[stem].append(place)
