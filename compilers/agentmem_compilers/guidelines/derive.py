"""From a store's evidence to its guidelines. Every count is taken from sources, and none is ever added up."""

import json
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence, Set
from dataclasses import replace
from functools import cache, partial

from agentmem_compilers.guidelines.decided import carry_over, decided_guidelines
from agentmem_compilers.guidelines.merging import conflicts, group
from agentmem_compilers.guidelines.mining.mine import MINERS_VERSION, mine
from agentmem_stores.collection.reading import LISTED
from agentmem_stores.guidelines.database import Draft
from agentmem_stores.guidelines.records import ACTIVE, REMOVED, Evidence, Finding, Guideline, Source, one_line
from agentmem_stores.guidelines.rows import (
    SUPPORTING,
    decode_finding,
    in_order,
    put_guidelines,
    read_findings,
    stored_aliases,
)
from agentmem_stores.guidelines.schema import WRITTEN

_EXAMPLES, _EXAMPLE_CHARACTERS = 3, 300


def derive(draft: Draft, *, hold: bool = False, anew: bool = False) -> int:
    """Bring the `guidelines` table up to date, and return how many are new. With `hold`, those await approval."""
    decided = decided_guidelines(draft) if anew or draft.option("miners") != MINERS_VERSION else []
    mined = mine(draft, anew=anew)
    carry_over(draft, decided)
    keys = _mined_alone(draft, mined)
    draft.run("DELETE FROM changed")
    if keys is None:
        findings = ranked_findings(draft, set(draft.column("SELECT episode FROM uncounted")), _mined(draft, "1"))
        deltas = draft.run("SELECT op, key, other FROM deltas WHERE episode NOT IN uncounted ORDER BY number")
        groups = _with_deltas(group(findings, draft.run("SELECT one, other FROM links")), deltas)
    else:
        groups, deltas = [[finding] for finding in _mined(draft, f"key {LISTED}", json.dumps(keys))], []
    sources, removed = _Sources(draft), {key for op, key, _ in deltas if op == "remove"}
    groups = [members for members in groups if sources.are_enough_for(members)]
    guidelines = [sources.guideline(members, removed) for members in groups]
    for place, rivals in conflicts([members[0] for members in groups]).items():
        others = [guidelines[other] for other in rivals if guidelines[other].status == ACTIVE]
        ids = tuple(sorted(other.id for other in others))
        guidelines[place] = replace(guidelines[place], conflicts=ids, opposed=sources.tasks(others))
    known = stored_aliases(draft, keys)
    if hold:
        held = set(draft.column("SELECT key FROM held"))
        for guideline in guidelines:
            if held.issuperset(known.intersection(guideline.aliases)):
                draft.connection.executemany("INSERT OR IGNORE INTO held VALUES (?)", zip(guideline.aliases))
    put_guidelines(draft, guidelines, keys)
    return sum(known.isdisjoint(guideline.aliases) for guideline in guidelines)


def _mined_alone(draft: Draft, keys: Collection[str]) -> list[str] | None:
    """These mined findings and those that they may conflict with, if no other guideline can have changed."""
    related = sorted({*keys, *draft.column("SELECT key FROM mined WHERE has_stances = 1")})
    is_curated = draft.value(f"SELECT 1 FROM deltas WHERE key {LISTED}", json.dumps(related))
    return None if is_curated or draft.value("SELECT 1 FROM changed WHERE episode = ?", WRITTEN) else related


def _mined(draft: Draft, condition: str, *parameters: object) -> list[Finding]:
    bodies = draft.column(f"SELECT body FROM mined WHERE {condition} ORDER BY key", *parameters)
    with draft.decoding():
        return [*map(decode_finding, bodies)]


def ranked_findings(draft: Draft, uncounted: Set[str], mined: Sequence[Finding] = ()) -> list[Finding]:
    """One for each key, with all its evidence, the best supported first."""
    by_key: defaultdict[str, list[Finding]] = defaultdict(list)
    for episode, finding in [*(("", finding) for finding in mined), *read_findings(draft)]:
        if uncounted.isdisjoint((episode, *(evidence.episode for evidence in finding.evidence))):
            by_key[finding.key].append(finding)
    findings = [
        replace(
            same[0],
            evidence=tuple(evidence for finding in same for evidence in finding.evidence),
            is_tentative=all(finding.is_tentative for finding in same),
        )
        for same in by_key.values()
    ]
    return sorted(findings, key=lambda one: (-len({evidence.episode for evidence in one.evidence}), one.key))


def _with_deltas(groups: list[list[Finding]], deltas: Sequence[tuple[str, str, str]]) -> list[list[Finding]]:
    """An update or a merge folds the group of `key` into that of `other`, whose wording then leads."""
    owner = {finding.key: members for members in groups for finding in members}
    for op, key, other in deltas:
        if op in ("update", "merge") and key in owner and other in owner:
            source, target = owner[key], owner[other]
            if source is not target:
                target += source
                owner |= {finding.key: target for finding in source}
                source.clear()
            target.sort(key=lambda finding: finding.key != other)
    return [members for members in groups if members]


class _Sources:
    """A guideline's row holds the sources of what was written. Those of what was mined are its sightings."""

    def __init__(self, draft: Draft) -> None:
        self._draft, self._task_text = draft, cache(partial(_task_text, draft))

    def guideline(self, members: Sequence[Finding], removed: Collection[str]) -> Guideline:
        leader, aliases = members[0], tuple(sorted(member.key for member in members))
        sources = in_order(self._source(evidence) for member in members for evidence in member.evidence)
        imported = next((member for member in members if member.section), leader)
        return Guideline(
            *(leader.key, leader.text, leader.trigger, leader.type, leader.origin, leader.cause, leader.topic, aliases),
            variants=tuple(sorted((member.text, member.trigger) for member in members[1:])),
            sources=sources,
            examples=self._examples(aliases, sources),
            confidence=max(member.confidence for member in members),
            trouble=max(member.trouble for member in members),
            section=imported.section,
            playbook_id=imported.playbook_id,
            status=REMOVED if any(alias in removed for alias in aliases) else ACTIVE,
        )

    def are_enough_for(self, members: Sequence[Finding]) -> bool:
        if not all(member.is_tentative for member in members):
            return True
        return len({self._source(evidence).task for member in members for evidence in member.evidence}) > 1

    def tasks(self, guidelines: Sequence[Guideline]) -> int:
        written = [source.task for guideline in guidelines for source in guideline.sources]
        aliases = [alias for guideline in guidelines for alias in guideline.aliases]
        sql = f"SELECT count(*) FROM (SELECT task {SUPPORTING} WHERE key {LISTED} UNION SELECT value FROM json_each(?))"
        return int(self._draft.value(sql, json.dumps(aliases), json.dumps(written)))

    def _examples(self, aliases: Sequence[str], sources: Iterable[Source]) -> tuple[str, ...]:
        episodes = {source.task: source.episode for source in sources}
        first = "SELECT task, min(episode) FROM sightings WHERE topic = ? GROUP BY task ORDER BY task LIMIT ?"
        for topic in self._draft.column(f"SELECT topic FROM mined_topics WHERE key {LISTED}", json.dumps(aliases)):
            for task, episode in self._draft.run(first, topic, _EXAMPLES):
                episodes[task] = min(episode, episodes.get(task, episode))
        return tuple(filter(None, (self._task_text(id) for _, id in sorted(episodes.items())[:_EXAMPLES])))

    def _source(self, evidence: Evidence) -> Source:
        sql = """SELECT name, line, task, outcome FROM episodes JOIN places ON episode = id WHERE id = ?
                 ORDER BY name, line LIMIT 1"""
        ((name, line, task, outcome),) = self._draft.run(sql, evidence.episode)
        return Source(name, line, evidence.step, evidence.quote, evidence.episode, task, outcome)


def _task_text(draft: Draft, id: str) -> str:
    text = draft.value("SELECT json_extract(body, '$.task') FROM episodes WHERE id = ?", id)
    return one_line(text)[:_EXAMPLE_CHARACTERS]
