"""Deriving a store's guidelines from its findings. Counts are always taken from the sources, never accumulated.

A guideline that a person decided on stays, even if newer miners, or a model asked again, no longer write it. New
wordings are searched for people's names, and a lesson that has one waits for review.
"""

from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence, Set
from dataclasses import replace
from functools import cache, partial

from agentmem_compilers.guidelines.merging import conflicting_leaders, group
from agentmem_compilers.guidelines.mining.mine import MINERS_VERSION, mine
from agentmem_compilers.guidelines.transcripts import UNCUT, step_text
from agentmem_compilers.models.runtime import Runtime
from agentmem_stores.guidelines.database import Draft, GuidelineStore
from agentmem_stores.guidelines.episodes import has_episode, read_run, read_task_text, source_of, uncounted_ids
from agentmem_stores.guidelines.findings import (
    count_supporting_tasks,
    derived_guidelines,
    example_episodes,
    has_deltas_on,
    has_finding,
    held_keys,
    hold_for_approval,
    in_order,
    keys_mined_from,
    keys_with_stances,
    put_delta,
    put_findings,
    put_guidelines,
    read_deltas,
    read_findings,
    read_links,
    read_mined,
    stored_aliases,
)
from agentmem_stores.guidelines.records import (
    ACTIVE,
    REMOVED,
    Evidence,
    Finding,
    Guideline,
    Source,
    one_line,
)
from agentmem_stores.guidelines.review import (
    put_unconfirmed,
    put_verdicts,
    read_decisions,
    read_unconfirmed,
    read_verdicts,
    wording_key,
)
from agentmem_stores.guidelines.sightings import clear_changes, needs_regrouping

_EXAMPLES = 3  # tasks kept with a guideline, which delivery compares with a new task
_EXAMPLE_CHARACTERS = 300


def derive(draft: Draft, *, hold: bool = False, anew: bool = False) -> int:
    """Bring the stored guidelines up to date, and return how many are new. With `hold`, new ones await approval."""
    decided = _decided_guidelines(draft) if anew or draft.option("miners") != MINERS_VERSION else []
    mined = mine(draft, anew=anew)
    _carry_over(draft, decided)
    keys = _keys_to_update(draft, mined)
    clear_changes(draft)
    if keys is None:
        findings = ranked_findings(draft, uncounted_ids(draft), read_mined(draft))
        deltas = read_deltas(draft)
        groups = _with_deltas(group(findings, read_links(draft)), deltas)
    else:
        groups, deltas = [[finding] for finding in read_mined(draft, keys)], []
    sources, removed = _Sources(draft), {key for op, key, _ in deltas if op == "remove"}
    unconfirmed = {members[0].key for members in groups if not sources.are_enough_for(members)}
    put_unconfirmed(draft, unconfirmed if keys is None else unconfirmed | (read_unconfirmed(draft) - set(keys)))
    guidelines = [sources.guideline(members, removed) for members in groups]
    for index, rivals in conflicting_leaders([members[0] for members in groups]).items():
        others = [guidelines[other] for other in rivals if guidelines[other].status == ACTIVE]
        ids = tuple(sorted(other.id for other in others))
        guidelines[index] = replace(guidelines[index], conflicts=ids, opposed=sources.count_tasks(others))
    known = stored_aliases(draft, keys)
    if hold:
        held = held_keys(draft)
        for guideline in guidelines:
            if held.issuperset(known.intersection(guideline.aliases)):
                hold_for_approval(draft, guideline)
    put_guidelines(draft, guidelines, keys)
    return sum(known.isdisjoint(guideline.aliases) for guideline in guidelines)


def _keys_to_update(draft: Draft, keys: Collection[str]) -> list[str] | None:
    """Return these mined findings' keys and those that they may conflict with, or None if all must be derived again."""
    related = sorted({*keys, *keys_with_stances(draft)})
    return None if has_deltas_on(draft, related) or needs_regrouping(draft) else related


def ranked_findings(draft: Draft, uncounted: Set[str], mined: Sequence[Finding] = ()) -> list[Finding]:
    """Return one finding for each key, with all the evidence for that key, the best supported first."""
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
    return sorted(
        findings, key=lambda finding: (-len({evidence.episode for evidence in finding.evidence}), finding.key)
    )


def _with_deltas(groups: list[list[Finding]], deltas: Sequence[tuple[str, str, str]]) -> list[list[Finding]]:
    """Apply the deltas.

    An update or a merge folds the group of `key` into that of `other`, whose wording then leads.
    """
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
    """Builds guidelines and counts their evidence.

    A guideline is stored with the sources of the findings that a model or a person wrote. The sources of its mined
    findings are read from the sightings, so that a new episode does not rewrite them.
    """

    def __init__(self, draft: Draft) -> None:
        self._draft, self._task_text = draft, cache(partial(_task_text, draft))

    def guideline(self, members: Sequence[Finding], removed: Collection[str]) -> Guideline:
        leader, aliases = members[0], tuple(sorted(member.key for member in members))
        sources = in_order(source_of(self._draft, evidence) for member in members for evidence in member.evidence)
        imported = next((member for member in members if member.section), leader)
        return Guideline(
            leader.key,
            leader.text,
            leader.trigger,
            leader.type,
            leader.origin,
            leader.cause,
            leader.topic,
            aliases,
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
        """Findings that are all tentative need a second task. A mined one has no evidence here, and stays tentative."""
        if not all(member.is_tentative for member in members):
            return True
        tasks = {source_of(self._draft, evidence).task for member in members for evidence in member.evidence}
        return len(tasks) > 1 and not any(member.always_waits for member in members)

    def count_tasks(self, guidelines: Sequence[Guideline]) -> int:
        written = [source.task for guideline in guidelines for source in guideline.sources]
        aliases = [alias for guideline in guidelines for alias in guideline.aliases]
        return count_supporting_tasks(self._draft, aliases, written)

    def _examples(self, aliases: Sequence[str], sources: Iterable[Source]) -> tuple[str, ...]:
        episodes = {source.task: source.episode for source in sources}
        for task, episode in example_episodes(self._draft, aliases, _EXAMPLES):
            episodes[task] = min(episode, episodes.get(task, episode))
        return tuple(filter(None, (self._task_text(id) for _, id in sorted(episodes.items())[:_EXAMPLES])))


def _task_text(draft: Draft, id: str) -> str:
    return one_line(read_task_text(draft, id))[:_EXAMPLE_CHARACTERS]


def _decided_guidelines(draft: Draft) -> list[Guideline]:
    """Return the guidelines that the review file names, as they were last derived."""
    ids = {decision.id for decision in read_decisions(draft)}
    return [guideline for guideline in derived_guidelines(draft) if ids.intersection(guideline.aliases)] if ids else []


def _carry_over(draft: Draft, decided: Sequence[Guideline]) -> None:
    """Store a finding for each guideline that has lost its findings but still has its evidence.

    Anything that is now mined from the same steps is merged into that guideline.
    """
    for guideline in decided:
        missing = [key for key in guideline.aliases if not has_finding(draft, key)]
        sources = [s for s in guideline.sources if has_episode(draft, s.episode)]
        if not missing or not sources or not all(_is_unredacted(draft, source) for source in sources):
            continue
        evidence = tuple(Evidence(source.episode, source.step, source.quote) for source in sources)
        wording = Finding(
            "", guideline.text, guideline.trigger, guideline.type, guideline.origin, guideline.cause, guideline.topic
        )
        kept = replace(wording, evidence=evidence, confidence=guideline.confidence)
        put_findings(draft, "", [replace(kept, key=key) for key in missing])
        successors = set(guideline.aliases)
        for source in sources:
            successors.update(keys_mined_from(draft, source, guideline.type))
        for key in sorted(successors - {guideline.id}):
            put_delta(draft, "", "merge", key, guideline.id)


def _is_unredacted(draft: Draft, source: Source) -> bool:
    """Check that a quote is still in its step, so that it cannot bring back what a newer pattern has redacted."""
    steps = read_run(draft, source.episode).episode.steps[source.step - 1 : source.step]
    return any(
        source.quote in text for step in steps for text in (step.result or "", step.text, step_text(step, UNCUT))
    )


def has_unsearched(store: GuidelineStore) -> bool:
    return bool(_wordings(store).keys() - read_verdicts(store).keys())


def search_for_names(draft: GuidelineStore, runtime: Runtime) -> None:
    """Search each wording once. The recogniser is loaded only if there is a new one."""
    wordings, verdicts = _wordings(draft), read_verdicts(draft)
    if new := {key: texts for key, texts in wordings.items() if key not in verdicts}:
        names = runtime.recogniser.names([text for texts in new.values() for text in texts])
        verdicts |= {key: any(names[text] for text in texts) for key, texts in new.items()}
    put_verdicts(draft, {key: verdicts[key] for key in wordings})


def _wordings(store: GuidelineStore) -> dict[str, tuple[str, str]]:
    """Return every (text, trigger), by key. Variants count too: a later build with no model may put one in the lead."""
    guidelines = derived_guidelines(store, with_sources=False)
    pairs = (pair for guideline in guidelines for pair in ((guideline.text, guideline.trigger), *guideline.variants))
    return {wording_key(*pair): pair for pair in pairs}
