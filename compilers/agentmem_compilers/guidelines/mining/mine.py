"""Keeping a store's mined findings up to date. Only the episodes that changed are read, one task at a time."""

from collections.abc import Collection, Iterator

from agentmem_compilers.guidelines.intake.episodes import recount
from agentmem_compilers.guidelines.mining.calls import calls_of
from agentmem_compilers.guidelines.mining.corrections import CORRECTION, correction_findings, corrections_in
from agentmem_compilers.guidelines.mining.errors import (
    error_findings,
    errors_in,
    repeat_findings,
    repeats_in,
    with_related_errors,
)
from agentmem_compilers.guidelines.mining.trials import TRIAL, TaskTrials, trial_findings, with_related_trials
from agentmem_stores.guidelines.database import Draft
from agentmem_stores.guidelines.episodes import (
    episode_ids,
    episodes_of_task,
    group_by_task,
    minable_among,
    read_run,
    task_has_outcome,
)
from agentmem_stores.guidelines.findings import delete_mined, put_mined, reset_mining, topics_sharing_a_finding
from agentmem_stores.guidelines.sightings import Sighting, Sightings, Topic, changed_episodes, request_regrouping
from agentmem_stores.sources.trajectories.episode import FAILURE, SUCCESS

MINERS_VERSION = 7  # raise it when a miner changes, so that stores are mined again


def mine(draft: Draft, *, anew: bool = False) -> set[str]:
    """Mine the changed episodes, and return the keys of the findings that may have been added, changed or removed."""
    changed, sightings = changed_episodes(draft), Sightings(draft)
    if anew or changed is None or draft.option("miners") != MINERS_VERSION:
        reset_mining(draft)
        request_regrouping(draft)
        draft.set("miners", MINERS_VERSION)
        changed = set(episode_ids(draft))
    topics: set[Topic] = set()
    for task, ids in group_by_task(draft, recount(draft, changed)).items():
        if is_compared := _has_both_outcomes(draft, task) or sightings.task_has_any(task, TRIAL):
            ids = episodes_of_task(draft, task)
        topics |= sightings.remove(ids)
        for sighting in _sightings_in(draft, ids, is_compared):
            sightings.add(task, sighting)
            topics.add(sighting.topic)
    return _update_findings(draft, topics)


def _has_both_outcomes(draft: Draft, task: str) -> bool:
    return all(task_has_outcome(draft, task, outcome) for outcome in (SUCCESS, FAILURE))


def _sightings_in(draft: Draft, ids: Collection[str], is_compared: bool) -> Iterator[Sighting]:
    """All `ids` belong to one task. If `is_compared` is true, they must be all of that task's episodes."""
    trials = TaskTrials()
    for id in minable_among(draft, ids):
        calls = calls_of(run := read_run(draft, id))
        yield from errors_in(run, calls)
        yield from corrections_in(run, calls)
        yield from repeats_in(run, calls)
        if is_compared:
            trials.add(run, calls)
    yield from trials.differences()


def _update_findings(draft: Draft, topics: set[Topic]) -> set[str]:
    sightings = Sightings(draft)
    while True:  # a topic may join or leave another topic's finding, so related topics are redone too
        related = topics_sharing_a_finding(draft, topics)
        related |= with_related_errors(sightings, topics) | with_related_trials(sightings, topics)
        if related <= topics:
            break
        topics |= related
    keys = delete_mined(draft, topics)
    # Corrections are free text, so they are grouped by wording together with the findings that a model wrote.
    if any(topic[0] == CORRECTION for topic in topics):
        request_regrouping(draft)
    present = sorted(topic for topic in topics if sightings.count_tasks(topic, limit=1))
    for find in (error_findings, correction_findings, trial_findings, repeat_findings):
        for mined in find(sightings, present):
            put_mined(draft, mined)
            keys.add(mined.finding.key)
    return keys
