"""Mining differences between a task's passed and failed trials. Most failures have no error, and show only here."""

import json
import re
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace

from agentmem_compilers.guidelines.intake.cleaning import WITHHELD
from agentmem_compilers.guidelines.mining.calls import Call
from agentmem_stores.guidelines.findings import MinedFinding
from agentmem_stores.guidelines.records import MINED, STRATEGY, Evidence, Finding, Run, key_of
from agentmem_stores.guidelines.sightings import Sighting, Sightings, Topic
from agentmem_stores.privacy.redaction import PLACEHOLDER
from agentmem_stores.sources.trajectories.episode import FAILURE, SUCCESS, USER

TRIAL = "trial"
CONFIDENCE = 0.5
"""A difference between trials only correlates with the outcome, so it counts for less than an error message."""

TROUBLE = 2.0  # a failed trial is taken to cost as much as this many wasted calls
_FEWEST_TASKS = 2
_MAX_VALUE = 40
_WORDINGS = {  # text, trigger, cause
    "value": (
        "When you call `{0}`, pass `{1}={2}`.",
        "about to call `{0}`",
        "Every passed trial did so, and failed trials of the same task did not.",
    ),
    "order": (
        "When you call `{0}`, first call `{1}`.",
        "about to call `{0}`",
        "Every passed trial did so, and failed trials of the same task did not.",
    ),
    "refrain": (
        "Before you call `{0}`, confirm that the task needs it and that the rules allow it.",
        "about to call `{0}`",
        "Failed trials called it, and no passed trial of the same task did.",
    ),
}
_NEEDED = "needed"
_PASSED = "passed"
_HABIT_SHARE = 0.9  # advice about a call must be followed by this share of the passed trials that make it


@dataclass(frozen=True)
class Divergence:
    """A point where a failed trial departed from the passed ones, in a form that can apply to other tasks."""

    topic: Topic
    passed: Sequence[Call]
    failed: Call


class _TrialSummary:
    """`actions` has the first call of each action that did not fail. `user_text` is all that the user said."""

    def __init__(self, run: Run, calls: Sequence[Call]) -> None:
        self.id, self.delivered, steps = run.id, run.delivered, run.episode.steps
        self.user_text = " ".join([run.episode.task, *(step.text for step in steps if step.kind == USER)]).casefold()
        self.actions: dict[str, Call] = {}
        for call in (call for call in calls if not call.failed):
            # A task may have thousands of trials, so only the fields that are compared are kept.
            settings = {} if call.shell or call.is_lookup or call.is_edit else _reusable_arguments(call)
            self.actions.setdefault(call.action, replace(call, arguments=settings, result=None))


class TaskTrials:
    """The passed and the failed runs of one task."""

    def __init__(self) -> None:
        self._trials: dict[str, list[_TrialSummary]] = {SUCCESS: [], FAILURE: []}

    def add(self, run: Run, calls: Sequence[Call]) -> None:
        if run.episode.outcome in self._trials and all(step.kind != WITHHELD for step in run.episode.steps):
            self._trials[run.episode.outcome].append(_TrialSummary(run, calls))

    def divergences(self) -> list[Divergence]:
        """Return one divergence for each topic. Its `passed` calls come from the first passed trial."""
        passed, found = self._trials[SUCCESS], dict[Topic, Divergence]()
        common = [call for call in passed[0].actions.values() if _all_call(passed, call.action)] if passed else []
        changing = [call for call in common if not call.is_lookup and not call.is_edit]
        for earlier, call in zip([None, *changing], changing, strict=False):
            agreed = {name: value for name, value in call.arguments.items() if _all_pass(passed, call, name, value)}
            for trial in (trial for trial in self._trials[FAILURE] if call.action in trial.actions):
                failed = trial.actions[call.action]
                for name in (name for name in agreed if failed.arguments.get(name) != agreed[name]):
                    topic: Topic = (TRIAL, "value", call.action, name, _as_json(agreed[name]))
                    found.setdefault(topic, Divergence(topic, [call], failed))
                if earlier and earlier.action not in trial.actions and _all_in_order(passed, earlier, call):
                    topic = (TRIAL, "order", call.action, earlier.action)
                    found.setdefault(topic, Divergence(topic, [earlier, call], failed))
        for trial in self._trials[FAILURE]:
            first_change = next(
                (call for call in trial.actions.values() if not call.is_lookup and not call.is_edit), None
            )
            for lookup in (call for call in common if call.is_lookup and call.action not in trial.actions):
                # Shell commands that only read are interchangeable, so none of them is advised.
                if first_change and not lookup.shell:
                    topic = (TRIAL, "order", first_change.action, lookup.action)
                    found.setdefault(topic, Divergence(topic, [lookup], first_change))
        return list(found.values())

    def differences(self) -> Iterator[Sighting]:
        passed, failed = self._trials[SUCCESS], self._trials[FAILURE]
        if not (passed and failed):
            return
        for divergence in self.divergences():
            for trial in passed:
                yield from _sighting_unless_given(trial, divergence.passed[0].action, *divergence.topic[1:])
        for action, call in passed[0].actions.items():
            if not call.is_lookup and _all_call(passed, action) and not _all_call(failed, action):
                for trial in passed:
                    yield from _sighting_unless_given(trial, action, _NEEDED, action)
        for trial in passed:
            for call in (call for call in trial.actions.values() if not call.is_lookup and not call.is_edit):
                earlier = [("order", other.action) for other in trial.actions.values() if other.step < call.step]
                values = [("value", f"{name} {_as_json(value)}") for name, value in call.arguments.items()]
                yield Sighting(
                    (TRIAL, _PASSED, call.action), Evidence(trial.id, call.step, call.action), earlier + values
                )
        in_a_pass = {action for trial in passed for action in trial.actions}
        for trial in failed:
            for action, call in trial.actions.items():
                if action not in in_a_pass and not call.is_lookup:  # looking something up breaks nothing
                    yield from _sighting_unless_given(trial, action, "refrain", action)


def with_related_trials(sightings: Sightings, topics: Collection[Topic]) -> set[Topic]:
    """Return the topics of the findings that these topics are evidence against."""
    needed, passed = ({topic[2] for topic in topics if topic[:2] == (TRIAL, kind)} for kind in (_NEEDED, _PASSED))
    habits = (sightings.under(TRIAL, kind, action) for action in passed for kind in ("value", "order"))
    return {(TRIAL, "refrain", action) for action in needed}.union(*habits)


def trial_findings(sightings: Sightings, topics: Sequence[Topic]) -> Iterator[MinedFinding]:
    """Trials also differ by chance, so a finding needs at least two more tasks for it than against it.

    It is also dropped if passed trials of other tasks often made the call without following the advice.
    """
    for topic in (topic for topic in topics if topic[0] == TRIAL and topic[1] in _WORDINGS):
        _, kind, *names = topic
        text, trigger, cause = (template.format(*names) for template in _WORDINGS[kind])
        tasks = sightings.count_tasks(topic)
        against = sightings.count_tasks((TRIAL, _NEEDED, *names)) if kind == "refrain" else 0
        passed = (TRIAL, _PASSED, names[0])
        kept_by = sightings.share(passed, kind, " ".join(names[1:])) if sightings.count_episodes(passed) else 1
        if tasks - against >= _FEWEST_TASKS and (kind == "refrain" or kept_by >= _HABIT_SHARE):
            stances = ((f"value of {names[:2]}", names[2]),) if kind == "value" else ()
            finding = Finding(
                key_of(kind, *names),
                text,
                trigger,
                STRATEGY,
                MINED,
                cause,
                topic=names[0],
                stances=stances,
                confidence=CONFIDENCE * (1 - against / tasks),
                trouble=1.0 if kind == "refrain" else TROUBLE,
                moment=key_of(*topic),
            )
            yield MinedFinding(finding, [topic])


def _sighting_unless_given(trial: _TrialSummary, action: str, kind: str, *names: str) -> Iterator[Sighting]:
    """Yield a sighting, unless the agent had been given this advice."""
    if kind not in _WORDINGS or _WORDINGS[kind][0].format(*names) not in trial.delivered:
        yield Sighting((TRIAL, kind, *names), Evidence(trial.id, trial.actions[action].step, action))


def _reusable_arguments(call: Call) -> dict[str, object]:
    """Return the arguments that could be the same in another task: no ids, amounts, prose or placeholders."""
    return {
        name: value
        for name, value in call.arguments.items()
        if isinstance(value, bool)
        or (isinstance(value, str) and len(value) <= _MAX_VALUE and not re.search(rf"\d.*\d|\s|{PLACEHOLDER}", value))
    }


def _as_json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)


def _all_call(trials: Sequence[_TrialSummary], action: str) -> bool:
    return all(action in trial.actions for trial in trials)


def _all_pass(trials: Sequence[_TrialSummary], call: Call, name: str, value: object) -> bool:
    """Return whether all trials passed this value unprompted.

    A value or an argument that the user named is specific to the task.
    """
    spoken = re.compile(rf"\b(?:{re.escape(str(value).casefold().replace('_', ' '))}|{re.escape(name.casefold())})\b")
    return all(
        trial.actions[call.action].arguments.get(name) == value and not spoken.search(trial.user_text)
        for trial in trials
    )


def _all_in_order(trials: Sequence[_TrialSummary], first: Call, second: Call) -> bool:
    return all(trial.actions[first.action].step < trial.actions[second.action].step for trial in trials)
