"""Identifying an episode, so that it is recognised in any file or format, and after its log has grown."""

import hashlib
import json
from collections.abc import Mapping

from agentmem_compilers.guidelines.intake.guards import without_delivered
from agentmem_stores.guidelines.records import EpisodeIdentity
from agentmem_stores.hashing import content_hash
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
