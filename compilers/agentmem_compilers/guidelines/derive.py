"""From a store's evidence to its guidelines. Every count is taken here, from sources, and none is ever added up."""

from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import replace

from agentmem_compilers.guidelines.intake.episodes import counted_episodes
from agentmem_compilers.guidelines.merging import conflicts, group
from agentmem_compilers.guidelines.mining.mine import mine
from agentmem_stores.guidelines.database import Draft
from agentmem_stores.guidelines.records import ACTIVE, REMOVED, Evidence, Finding, Guideline, Source, one_line
from agentmem_stores.guidelines.rows import derived_guidelines, put_guidelines, read_findings, read_run

_EXAMPLES, _EXAMPLE_CHARACTERS = 3, 300


def derive(draft: Draft, *, hold: bool = False, mined: Sequence[Finding] | None = None) -> None:
    """Write the `guidelines` table anew. With `hold`, those that are new await approval. `mined` saves mining again."""
    counted = counted_episodes(draft)
    findings = ranked_findings(draft, counted, mine(draft, counted) if mined is None else mined)
    deltas = [
        row[1:] for row in draft.run("SELECT episode, op, key, other FROM deltas ORDER BY number") if row[0] in counted
    ]
    groups = _with_deltas(group(findings, draft.run("SELECT one, other FROM links")), deltas)
    removed = {key for op, key, _ in deltas if op == "remove"}
    sources = _Sources(draft)
    guidelines = [sources.guideline(members, removed) for members in groups]
    opposed = conflicts([members[0] for members in groups])
    for place, rivals in opposed.items():
        others = [guidelines[other] for other in rivals if guidelines[other].status == ACTIVE]
        tasks = len({source.task for other in others for source in other.sources})
        guidelines[place] = replace(guidelines[place], conflicts=tuple(sorted(own.id for own in others)), opposed=tasks)
    if hold:
        known = {alias for own in derived_guidelines(draft) for alias in own.aliases}
        held = set(draft.column("SELECT key FROM held"))
        for own in guidelines:
            if held.issuperset(known.intersection(own.aliases)):
                draft.connection.executemany("INSERT OR IGNORE INTO held VALUES (?)", zip(own.aliases))
    put_guidelines(draft, guidelines)


def ranked_findings(draft: Draft, counted: Collection[str], mined: Sequence[Finding] = ()) -> list[Finding]:
    """One for each key, with all its evidence, the best supported first."""
    by_key: defaultdict[str, list[Finding]] = defaultdict(list)
    for episode, finding in [*(("", own) for own in mined), *read_findings(draft)]:
        if all(id in counted for id in (episode, *(own.episode for own in finding.evidence)) if id):
            by_key[finding.key].append(finding)
    findings = [replace(own[0], evidence=tuple(e for one in own for e in one.evidence)) for own in by_key.values()]
    return sorted(findings, key=lambda own: (-len({evidence.episode for evidence in own.evidence}), own.key))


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
    def __init__(self, draft: Draft) -> None:
        self._draft = draft
        self._episodes = {id: rest for id, *rest in draft.run("SELECT id, task, outcome FROM episodes")}
        self._places = {
            id: rest for id, *rest in draft.run("SELECT episode, name, line FROM places ORDER BY 2 DESC, 3 DESC")
        }
        self._tasks: dict[str, str] = {}

    def guideline(self, members: Sequence[Finding], removed: Collection[str]) -> Guideline:
        leader, aliases = members[0], tuple(sorted(own.key for own in members))
        sources = sorted(
            {self._source(e) for own in members for e in own.evidence}, key=lambda s: tuple(vars(s).values())
        )
        episodes = sorted({source.task: source.episode for source in sources}.items())[:_EXAMPLES]
        imported = next((own for own in members if own.section), leader)
        return Guideline(
            *(leader.key, leader.text, leader.trigger, leader.type, leader.origin, leader.cause, leader.topic, aliases),
            variants=tuple(sorted((own.text, own.trigger) for own in members[1:])),
            sources=tuple(sources),
            examples=tuple(filter(None, (self._task(id) for _, id in episodes))),
            confidence=max(own.confidence for own in members),
            section=imported.section,
            playbook_id=imported.playbook_id,
            status=REMOVED if any(alias in removed for alias in aliases) else ACTIVE,
        )

    def _source(self, evidence: Evidence) -> Source:
        (name, line), (task, outcome) = self._places[evidence.episode], self._episodes[evidence.episode]
        return Source(name, line, evidence.step, evidence.quote, evidence.episode, task, outcome)

    def _task(self, id: str) -> str:
        if id not in self._tasks:
            self._tasks[id] = one_line(read_run(self._draft, id).episode.task)[:_EXAMPLE_CHARACTERS]
        return self._tasks[id]
