"""Extraction by the user's own agent: it is handed the user's turns of one session, and gives back the rules in them.

Code checks each rule against its turn. A rule then waits for review.
"""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from agentmem_compilers.guidelines.asking.extraction import checked_advice
from agentmem_compilers.guidelines.derive import derive
from agentmem_compilers.guidelines.intake.episodes import counted_episodes
from agentmem_compilers.guidelines.mining.corrections import TROUBLE
from agentmem_compilers.guidelines.mining.turns import UserTurn, user_turns
from agentmem_compilers.guidelines.tooling import choices_in
from agentmem_stores.errors import InputError
from agentmem_stores.guidelines.database import Draft, GuidelineStore, change_briefly, open_or_empty
from agentmem_stores.guidelines.episodes import episode_ids, has_episode, read_run
from agentmem_stores.guidelines.findings import replace_findings
from agentmem_stores.guidelines.playbook import read_playbook
from agentmem_stores.guidelines.records import MODEL, STRATEGY, USER_SAID, Evidence, Finding, Run, key_of, one_line
from agentmem_stores.guidelines.sightings import request_regrouping

_READ = "read by an agent"  # the setting that lists those episodes
_BEFORE_CHARACTERS = 400
_MOST_LESSONS = 100


def next_session(path: Path) -> dict[str, Any]:
    """Return the first episode that no agent has read and in which the user spoke again, with those turns."""
    with open_or_empty(path) as store, store.transaction():
        unread = _unread(store)
        for passed, id in enumerate(unread):
            if turns := [*map(_shown, user_turns(read_run(store, id)))]:
                return {"session": id, "turns": turns, "later_sessions": len(unread) - passed - 1}
    return {"session": None, "turns": [], "later_sessions": 0}


def save_lessons(path: Path, id: str, lessons: Sequence[Mapping[str, Any]], *, hold: bool) -> dict[str, int]:
    """Store all of an episode's lessons in place of any that an agent gave before, or raise and store none."""
    if len(lessons) > _MOST_LESSONS:
        raise InputError(f"a session may have at most {_MOST_LESSONS} lessons")

    def work(draft: Draft) -> dict[str, int]:
        if not has_episode(draft, id):
            raise InputError(f"there is no session {id!r}")
        run, findings = read_run(draft, id), []
        turns = [*user_turns(run)]
        for number, lesson in enumerate(lessons, 1):
            try:
                findings.append(_finding_of(lesson, run, turns))
            except ValueError as error:
                raise InputError(f"lesson {number}: {error}; nothing was saved") from error
        # A name of their own keeps them when a model reads the episode too.
        replace_findings(draft, f"agent:{id}", findings)
        _mark_read(draft, id)
        request_regrouping(draft)
        added = derive(draft, hold=hold)
        return {"added": added, "held": len(read_playbook(draft, with_sources=False).held)}

    return change_briefly(path, work)


def _unread(store: GuidelineStore) -> list[str]:
    return sorted(counted_episodes(store) - set(store.option(_READ) or ()))


def _mark_read(draft: Draft, id: str) -> None:
    """Also mark the episodes that were passed over for having no turn, so that they are not opened again."""
    passed = (other for other in _unread(draft) if other < id and not any(user_turns(read_run(draft, other))))
    read = {id, *passed, *(draft.option(_READ) or ())}
    draft.set(_READ, sorted(read.intersection(episode_ids(draft))))


def _shown(turn: UserTurn) -> dict[str, Any]:
    return {"turn": turn.step, "agent": turn.last_action(_BEFORE_CHARACTERS), "user": turn.text}


def _finding_of(lesson: Mapping[str, Any], run: Run, turns: Sequence[UserTurn]) -> Finding:
    turn = next((turn for turn in turns if turn.step == lesson.get("turn")), None)
    if turn is None:
        raise ValueError("field turn must be the number of one of the session's turns")
    if not isinstance(quote := lesson.get("quote"), str) or not quote.strip() or quote not in turn.text:
        raise ValueError("field quote must be copied from that turn, letter for letter")
    text, _, _ = checked_advice({"text": lesson.get("text"), "type": STRATEGY}, [run])
    return Finding(
        key_of(text, ""),
        text,
        "",
        STRATEGY,
        MODEL,
        cause=USER_SAID + one_line(quote),
        evidence=(Evidence(run.id, turn.step, quote),),
        stances=choices_in(text),
        trouble=TROUBLE,
        is_tentative=True,
        always_waits=True,
    )
