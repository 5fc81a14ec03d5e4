"""An episode's life in a store: identifying it, adding it, deciding whether it counts, and erasing it.

It is known by hashes of its steps, so it is recognised in any file or format, and after its log has grown.
"""

import hashlib
import json
import os
import shutil
from collections.abc import Collection, Mapping, Sequence
from functools import partial
from pathlib import Path

from agentmem_compilers.guidelines.intake.cleaning import clean, without_delivered
from agentmem_stores.guidelines import INDEX
from agentmem_stores.guidelines.database import Draft, GuidelineStore
from agentmem_stores.guidelines.episodes import (
    delete_episodes,
    delete_repo,
    delete_unused_instructions,
    episode_ids,
    identities_of,
    identities_starting_at,
    insert_episode,
    mark_uncounted,
    possible_beginnings_of,
    put_held_out,
    read_run,
    redacted_otherwise,
    replace_content,
    replace_copy,
    repo_names,
    set_outcome,
    set_redaction,
    stored_copy,
    without_held_out,
)
from agentmem_stores.guidelines.findings import delete_findings_from, is_cited
from agentmem_stores.guidelines.records import EpisodeIdentity, Run
from agentmem_stores.guidelines.reply_cache import erase_replies
from agentmem_stores.hashing import content_hash
from agentmem_stores.privacy.redaction import RULES_VERSION, redacted
from agentmem_stores.sources.text import STDIN
from agentmem_stores.sources.trajectories.episode import CALL, SAY, UNKNOWN, Episode


def identify(episode: Episode) -> EpisodeIdentity:
    """Hash an episode's steps.

    What the agent says just before a call is ignored, since converters drop or invent it.
    """
    task = without_delivered(episode.task)[0]
    state = tip = _next_state("", " ".join(task.split()))
    states, length, is_waiting = [state], 0, False
    for step, following in zip(episode.steps, [*episode.steps[1:], None], strict=False):
        event = json.dumps([step.name, step.arguments], sort_keys=True) if step.kind == CALL else step.kind + step.text
        states.append(after := _next_state(state, event))
        length += 1 + (step.result is not None)
        if step.kind == SAY and following and following.kind == CALL:
            continue
        if step.result is not None:
            states.append(after := _next_state(after, step.result.strip()))
        is_unanswered = step.kind == CALL and step.result is None
        state, tip, is_waiting = after, tip if is_waiting and is_unanswered else after, is_unanswered
    return EpisodeIdentity(
        id=content_hash(state, episode.task_id, episode.trial, episode.outcome)[:16],
        task=(content_hash(episode.domain, episode.task_id) if episode.task_id else task_hash(task))[:12],
        states=states,
        tip=tip,
        size=[length, episode.outcome != UNKNOWN or bool(episode.trial), bool(episode.task_id)],
        names=[task_hash(name) for name in (task, episode.task_id) if name],
    )


def task_hash(text: str) -> str:
    return content_hash(" ".join(text.casefold().split()))[:16]


def superseded(identities: Mapping[str, EpisodeIdentity]) -> set[str]:
    """Return the episodes that are only the beginning of another, or a copy of it with less information."""
    tips = {identity.tip for identity in identities.values() if not identity.size[1]}
    largest: dict[str, list[int]] = {}
    for identity in identities.values():
        for state in tips.intersection(identity.states):
            largest[state] = max(largest.get(state, identity.size), identity.size)
    return {id for id, identity in identities.items() if not identity.size[1] and largest[identity.tip] > identity.size}


def _next_state(state: str, event: str) -> str:
    return hashlib.sha256((state + event).encode(errors="replace")).hexdigest()[:16]


def origin_of(path: Path, store: Path) -> str:
    """Return a log's path relative to the store's folder, which stays valid when both are moved together."""
    return "stdin" if path == STDIN else redacted(Path(os.path.relpath(path.resolve(), store.resolve())).as_posix())


def put_episode(draft: Draft, identity: EpisodeIdentity, episode: Episode, name: str, patterns: Sequence[str]) -> int:
    """Store an episode, and return how many of its values were shortened.

    If several logs hold a copy of it, the same copy is kept in whatever order they are read.
    """
    id, redaction = identity.id, _redaction(patterns)
    copy_rank = f"{name}\n{episode.line:09}\n{content_hash(episode.instructions, len(episode.steps))}"
    stored = stored_copy(draft, id)
    if not stored:
        run, cuts = clean(id, identity.task, episode, patterns)
        insert_episode(draft, run, identity, redaction, copy_rank)
        return cuts
    outcome, redacted_with, kept_rank = stored
    if episode.outcome not in (outcome, UNKNOWN):  # the episode was graded after it was first read
        set_outcome(draft, id, episode.outcome)
    if copy_rank < kept_rank and redacted_with == redaction:
        run = clean(id, identity.task, episode, patterns)[0]
        if not is_cited(draft, id):  # findings cite the step numbers of the copy that the model read
            replace_copy(draft, run, copy_rank)
    return 0


def redact_stored(draft: Draft, patterns: Sequence[str]) -> int:
    """Apply new redaction rules and patterns to the episodes that were stored before them.

    Returns how many episodes changed. A model's findings and cached replies about those episodes are erased.
    """
    redaction, changed = _redaction(patterns), []
    current = redaction if patterns else f"{RULES_VERSION}:*"
    for id in redacted_otherwise(draft, current):
        old = read_run(draft, id)
        new = clean(id, old.task, old.episode, patterns)[0]
        new = Run(id, old.task, new.episode, redacted(old.delivered, patterns))
        if new != old:
            changed.append(new)
        set_redaction(draft, id, redaction)
    for name in repo_names(draft) if patterns else ():
        if redacted(name, patterns) != name:
            delete_repo(draft, name)
    for run in changed:
        replace_content(draft, run)
    if changed:
        _erase_derived(draft, [run.id for run in changed])
    return len(changed)


def was_given_patterns(store: GuidelineStore) -> bool:
    """Whether an earlier run redacted with patterns of the user's, which are not stored: they may spell a secret."""
    return bool(redacted_otherwise(store, f"*:{content_hash([])}"))


def _redaction(patterns: Sequence[str]) -> str:
    return f"{RULES_VERSION}:{content_hash(sorted(patterns))}"


def erase_episodes(draft: Draft, ids: Collection[str]) -> None:
    delete_episodes(draft, ids)
    _erase_derived(draft, ids)


def superseded_among(store: GuidelineStore, ids: Collection[str]) -> set[str]:
    """Return the episodes among `ids` of which the store has a longer copy.

    A longer copy starts at the same state, so only episodes with that first state are compared.
    """
    known = identities_of(store, ids)
    if unfinished := [identity for identity in known.values() if not identity.size[1]]:
        openings = [identity.states[0] for identity in unfinished]
        # Filtering by the tip saves reading every run of a task that was repeated many times.
        tip = unfinished[0].tip if len(unfinished) == 1 else ""
        known |= identities_starting_at(store, openings, tip)
    return superseded(known).intersection(ids)


def hold_out(draft: Draft, names: Collection[str]) -> None:
    """Stop all trials of the tasks with these texts or ids from supporting a guideline, now and in later builds."""
    for name in names:
        put_held_out(draft, task_hash(name))


def counted_episodes(store: GuidelineStore, ids: Collection[str] | None = None) -> set[str]:
    """Return the episodes, among `ids` or all, that have no longer copy and whose task is not held out."""
    ids = episode_ids(store) if ids is None else ids
    return without_held_out(store, ids) - superseded_among(store, ids)


def recount(draft: Draft, changed: Collection[str]) -> set[str]:
    """Mark the episodes that stop counting as evidence because of the `changed` ones, and return both sets as one."""
    compared = {*changed, *possible_beginnings_of(draft, changed)}
    for id in (uncounted := compared - counted_episodes(draft, compared)):
        mark_uncounted(draft, id)
    return {*changed, *uncounted}


def _erase_derived(draft: Draft, ids: Collection[str]) -> None:
    """Erase the findings that come from or quote these episodes, their cached replies, and the store's vectors."""
    gone = set(ids)
    delete_findings_from(draft, gone)
    delete_unused_instructions(draft)
    draft.on_erasure += [partial(erase_replies, gone), partial(shutil.rmtree, draft.folder / INDEX, ignore_errors=True)]
