"""Grouping findings that say the same, and pairing those that say the opposite. Their order makes no difference."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import combinations
from statistics import fmean

from agentmem_stores.guidelines.records import MINED, MODEL, Finding
from agentmem_stores.guidelines.wording import (
    SAME_SUBJECT,
    is_near_duplicate,
    is_opposite,
    jaccard,
    subject_stems,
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
    first_about: dict[str, int] = {}
    for place, finding in enumerate(findings):
        alike[place].add(first_about.setdefault(finding.moment or finding.key, place))
    for earlier, later in _similar(findings):
        if is_near_duplicate(findings[earlier].text, findings[later].text) and _same_case(
            findings[earlier], findings[later]
        ):
            alike[later].add(earlier)
    groups: dict[int, list[Finding]] = {}
    for place, finding in enumerate(findings):
        leaders = (earlier for earlier in sorted(alike[place]) if earlier in groups)
        leader = next((earlier for earlier in leaders if _may_join(findings[earlier], finding)), place)
        groups.setdefault(leader, []).append(finding)
    return [*map(_most_typical_first, groups.values())]


def conflicts(leaders: Sequence[Finding]) -> Mapping[int, set[int]]:
    """By place in `leaders`. Opposite advice for two different cases is no conflict."""
    pairs = [
        (one, other)
        for one, other in _similar(leaders)
        if _are_opposed(leaders[one], leaders[other]) and _same_case(leaders[one], leaders[other], vague=True)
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


def _may_join(leader: Finding, finding: Finding) -> bool:
    """Two rules about one moment may well differ by a "not", and still give the same advice."""
    is_same_moment = (leader.moment or leader.key) == (finding.moment or finding.key)
    return not (_are_opposed(leader, finding) if is_same_moment else takes_other_side(leader.text, finding.text))


def _are_opposed(one: Finding, other: Finding) -> bool:
    """By their words, unless both choose the same tool: "don't use npm, use pnpm" agrees with "use pnpm"."""
    is_same_choice = one.stances and one.stances == other.stances and "," in one.text + other.text
    return not is_same_choice and is_opposite(one.text, other.text)


def _most_typical_first(members: list[Finding]) -> list[Finding]:
    """Of a model's wordings of one moment, the one that most of the others resemble is the least likely to be wrong."""
    if not all(member.moment and member.origin == MODEL for member in members):
        return members
    votes = Counter(stem for member in members for stem in subject_stems(member.text) for _ in member.evidence)
    typical = max(members, key=lambda member: fmean([votes[stem] for stem in subject_stems(member.text)] or [0]))
    return [typical, *(member for member in members if member is not typical)]


def _same_case(one: Finding, other: Finding, *, vague: bool = False) -> bool:
    """With `vague`, advice that names no trigger applies to every case."""
    a, b = subject_stems(one.trigger), subject_stems(other.trigger)
    return jaccard(a, b) >= _SAME_TRIGGER or (vague and not (a and b))


def _similar(findings: Sequence[Finding]) -> Iterator[tuple[int, int]]:
    """Pairs (earlier, later) that may overlap enough: any two that do share one of their rarest stems.

    Mined findings share templates, and are grouped by what they were mined from instead.
    """
    subjects = {place: subject_stems(own.text) for place, own in enumerate(findings) if own.origin != MINED}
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
