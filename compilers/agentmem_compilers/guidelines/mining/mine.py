"""Keeping a store's mined findings up to date. Only the episodes that changed are read, one task at a time."""

import json
from collections import defaultdict
from collections.abc import Collection, Iterator

from agentmem_compilers.guidelines.intake.episodes import recount
from agentmem_compilers.guidelines.mining.calls import calls_of
from agentmem_compilers.guidelines.mining.corrections import CORRECTION, correction_lessons, corrections_in
from agentmem_compilers.guidelines.mining.errors import error_lessons, errors_in, with_related_errors
from agentmem_compilers.guidelines.mining.repeats import repeat_lessons, repeats_in
from agentmem_compilers.guidelines.mining.sightings import Sighting, Sightings, Topic, listed, topic_name, topics_named
from agentmem_compilers.guidelines.mining.trials import TRIAL, Trials, trial_lessons, with_related_trials
from agentmem_stores.collection.reading import LISTED
from agentmem_stores.guidelines.database import Draft
from agentmem_stores.guidelines.rows import encode_finding, read_run
from agentmem_stores.guidelines.schema import EVERY_EPISODE, WRITTEN
from agentmem_stores.sources.trajectories.episode import FAILURE, INFRASTRUCTURE, SUCCESS

MINERS_VERSION = 2  # raise it when a miner changes, so that stores are mined again


def mine(draft: Draft, *, anew: bool = False) -> set[str]:
    """Returns the keys of the findings that may have come, changed or gone."""
    changed, sightings = set(draft.column("SELECT episode FROM changed")) - {WRITTEN}, Sightings(draft)
    if anew or EVERY_EPISODE in changed or draft.option("miners") != MINERS_VERSION:
        for table in ("sightings", "traits", "mined", "mined_topics", "uncounted"):
            draft.run(f"DELETE FROM {table}")
        draft.run("INSERT INTO changed VALUES (?)", WRITTEN)
        draft.set("miners", MINERS_VERSION)
        changed = set(draft.column("SELECT id FROM episodes"))
    topics: set[Topic] = set()
    for task, ids in _by_task(draft, recount(draft, changed)).items():
        if is_compared := _has_both_outcomes(draft, task) or sightings.has(task, TRIAL):
            ids = draft.column("SELECT id FROM episodes WHERE task = ?", task)
        topics |= sightings.remove(ids)
        for sighting in _sightings_in(draft, ids, is_compared):
            sightings.add(task, sighting)
            topics.add(sighting.topic)
    return _word_lessons(draft, topics)


def _by_task(draft: Draft, ids: Collection[str]) -> dict[str, list[str]]:
    by_task = defaultdict(list)
    for task, id in draft.run(f"SELECT task, id FROM episodes WHERE id {LISTED}", json.dumps([*ids])):
        by_task[task].append(id)
    return by_task


def _has_both_outcomes(draft: Draft, task: str) -> bool:
    sql = "SELECT 1 FROM episodes WHERE task = ? AND outcome = ? LIMIT 1"
    return all(draft.value(sql, task, outcome) for outcome in (SUCCESS, FAILURE))


def _sightings_in(draft: Draft, ids: Collection[str], is_compared: bool) -> Iterator[Sighting]:
    """`ids` are of one task. If its trials are compared, they are all of them."""
    sql = f"SELECT id FROM episodes WHERE id {LISTED} AND is_mined AND outcome != ? AND id NOT IN uncounted ORDER BY id"
    trials = Trials()
    for id in draft.column(sql, json.dumps([*ids]), INFRASTRUCTURE):
        calls = calls_of(run := read_run(draft, id))
        yield from errors_in(run, calls)
        yield from corrections_in(run, calls)
        yield from repeats_in(run, calls)
        if is_compared:
            trials.add(run, calls)
    yield from trials.differences()


def _word_lessons(draft: Draft, topics: set[Topic]) -> set[str]:
    sightings, fellows = Sightings(draft), f"SELECT key FROM mined_topics WHERE topic {LISTED}"
    while True:  # a topic may join another's lesson, or leave it
        related = topics_named(draft.column(f"SELECT topic FROM mined_topics WHERE key IN ({fellows})", listed(topics)))
        related |= with_related_errors(sightings, topics) | with_related_trials(sightings, topics)
        if related <= topics:
            break
        topics |= related
    keys = set(draft.column(f"DELETE FROM mined_topics WHERE topic {LISTED} RETURNING key", listed(topics)))
    draft.run(f"DELETE FROM mined WHERE key {LISTED}", json.dumps([*keys]))
    if any(topic[0] == CORRECTION for topic in topics):  # users' words are grouped like all else that was written
        draft.run("INSERT INTO changed VALUES (?)", WRITTEN)
    present = sorted(topic for topic in topics if sightings.tasks(topic, limit=1))
    for lessons in (error_lessons, correction_lessons, trial_lessons, repeat_lessons):
        for lesson in lessons(sightings, present):
            finding = lesson.finding
            row = (finding.key, bool(finding.stances), encode_finding(finding))
            draft.run("INSERT OR IGNORE INTO mined VALUES (?, ?, ?)", *row)
            for place, topic in enumerate(lesson.topics):
                draft.run("INSERT INTO mined_topics VALUES (?, ?, ?)", topic_name(topic), finding.key, place)
            keys.add(finding.key)
    return keys
