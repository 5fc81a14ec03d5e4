"""Differences between the passed and the failed trials of a task. Most failures have no error, and show only here."""

import json
import re
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence

from agentmem_compilers.guidelines.intake.guards import WITHHELD
from agentmem_compilers.guidelines.mining.calls import WORDS, Call
from agentmem_compilers.guidelines.mining.sightings import Lesson, Sighting, Sightings, Topic
from agentmem_stores.guidelines.records import MINED, STRATEGY, Evidence, Finding, Run, key_of
from agentmem_stores.privacy.redaction import PLACEHOLDER
from agentmem_stores.sources.trajectories.episode import FAILURE, SUCCESS

TRIAL = "trial"
CONFIDENCE = 0.5
"""A difference goes with the outcome; unlike an error's message, it does not say that it was the cause."""

_MAX_FIXED_VALUES = 3
_WORDINGS = {  # text, trigger, cause
    "look": (
        "When a task depends on what `{0}` returns, call it before you act or answer.",
        "a task depends on what `{0}` returns",
        "Every passed trial called it, and failed trials of the same task did not.",
    ),
    "do": (
        "When a task calls for `{0}`, make the call before you finish.",
        "a task calls for `{0}`",
        "Every passed trial called it, and failed trials of the same task did not.",
    ),
    "refrain": (
        "Before you call `{0}`, confirm that the task needs it and that the rules allow it.",
        "about to call `{0}`",
        "Failed trials called it, and no passed trial of the same task did.",
    ),
    "argument": (
        "Check `{1}` against the request before you call `{0}`: a wrong value gives no error.",
        "about to call `{0}`",
        "Failed trials gave it a value that no passed trial of the same task did.",
    ),
}


class _Trial:
    """For each action that worked, its first step, and the first step of each value of each argument."""

    def __init__(self, run: Run, calls: Sequence[Call]) -> None:
        self.id, self.delivered = run.id, run.delivered
        self.actions: dict[str, Call] = {}
        self.values: defaultdict[tuple[str, str], dict[str, int]] = defaultdict(dict)
        for call in (call for call in calls if not call.failed):
            self.actions.setdefault(call.action, Call(call.step, 0, call.action, {}, None, False))
            for name, value in call.arguments.items() if WORDS not in call.arguments and not call.is_lookup else ():
                shown = json.dumps(value, sort_keys=True)
                if len(shown) < 500 and not re.search(PLACEHOLDER, shown):  # placeholders differ between runs
                    self.values[call.action, name].setdefault(shown, call.step)


class Trials:
    """The runs of one task."""

    def __init__(self) -> None:
        self._trials: dict[str, list[_Trial]] = {SUCCESS: [], FAILURE: []}

    def add(self, run: Run, calls: Sequence[Call]) -> None:
        if run.episode.outcome in self._trials and all(step.kind != WITHHELD for step in run.episode.steps):
            self._trials[run.episode.outcome].append(_Trial(run, calls))

    def differences(self) -> Iterator[Sighting]:
        passed, failed = self._trials[SUCCESS], self._trials[FAILURE]
        if not (passed and failed):
            return
        in_a_pass = {action for trial in passed for action in trial.actions}
        for action, call in passed[0].actions.items():
            if all(action in trial.actions for trial in passed) and any(action not in own.actions for own in failed):
                for trial in passed:
                    yield from _noted(trial, trial.actions[action].step, "look" if call.is_lookup else "do", action)
        right: defaultdict[tuple[str, str], set[str]] = defaultdict(set)
        for trial in passed:
            for argument, values in trial.values.items():
                right[argument].update(values)
        for trial in failed:
            for action, call in trial.actions.items():
                if action not in in_a_pass:  # looking something up breaks nothing
                    yield from _noted(trial, call.step, "needless" if call.is_lookup else "refrain", action)
            for argument, values in trial.values.items():
                # Free text differs in every trial, passed or not.
                is_choice = 0 < len(right[argument]) <= _MAX_FIXED_VALUES and not any(map(_is_prose, values))
                if is_choice and (steps := [step for value, step in values.items() if value not in right[argument]]):
                    yield from _noted(trial, steps[0], "argument", *argument)


def with_related_trials(topics: Collection[Topic]) -> set[Topic]:
    return {(TRIAL, "look", topic[2]) for topic in topics if topic[:2] == (TRIAL, "needless")}


def trial_lessons(sightings: Sightings, topics: Sequence[Topic]) -> Iterator[Lesson]:
    for topic in (topic for topic in topics if topic[0] == TRIAL and topic[1] in _WORDINGS):
        _, kind, *names = topic
        text, trigger, cause = (template.format(*names) for template in _WORDINGS[kind])
        stances = ((f"use of {names[0]}", kind),) if kind in ("do", "refrain") else ()
        # Trials differ in their lookups by chance, which shows as tasks where only failed trials made one.
        chance = sightings.tasks((TRIAL, "needless", names[0])) / sightings.tasks(topic) if kind == "look" else 0
        if chance < 1:
            details = (cause, names[0], (), stances, CONFIDENCE * (1 - chance))
            yield Lesson(Finding(key_of(kind, *names), text, trigger, STRATEGY, MINED, *details), [topic])


def _noted(trial: _Trial, step: int, kind: str, *names: str) -> Iterator[Sighting]:
    """Nothing, if the agent had this very lesson."""
    if kind not in _WORDINGS or _WORDINGS[kind][0].format(*names) not in trial.delivered:
        yield Sighting((TRIAL, kind, *names), Evidence(trial.id, step, names[-1]))


def _is_prose(shown: str) -> bool:
    return shown.startswith('"') and shown.count(" ") > 3
