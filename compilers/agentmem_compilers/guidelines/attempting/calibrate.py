"""Trying delivery settings on held-out tasks, and saving the best for the model that was tried."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import fmean
from typing import Any

from agentmem_compilers.guidelines.attempting.generators import Generator, open_generator
from agentmem_compilers.guidelines.delivery.deliverer import Deliverer, as_text, model_label
from agentmem_compilers.guidelines.delivery.project import FittedPlaybook
from agentmem_compilers.guidelines.intake.episodes import counted_episodes, hold_out, task_hash
from agentmem_compilers.guidelines.options import Calibrate, DeliveryOptions, delivery_record
from agentmem_compilers.metrics import wilson_interval
from agentmem_compilers.models.runtime import Runtime
from agentmem_compilers.models.tokens import token_counter
from agentmem_compilers.progress import Note, Progress, Step, silent
from agentmem_stores.atomic import require_writable
from agentmem_stores.errors import InputError, ModelError
from agentmem_stores.guidelines.database import Draft, GuidelineStore, change
from agentmem_stores.guidelines.episodes import all_identities
from agentmem_stores.guidelines.playbook import UNHELPFUL, Playbook, read_playbook
from agentmem_stores.guidelines.records import Guideline
from agentmem_stores.guidelines.review import read_decisions
from agentmem_stores.sources.questions import QUESTION, Question
from agentmem_stores.sources.trajectories.episode import FAILURE, SUCCESS

_NO_GUIDELINES = DeliveryOptions(select="cosine", core=0, picks=0)
_CANDIDATES = (
    DeliveryOptions(select="cosine", core=0, picks=1),
    DeliveryOptions(select="cosine", core=0, picks=3),
    DeliveryOptions(select="cosine", core=2, picks=5),
    DeliveryOptions(select="priority", core=0, picks=3),
    DeliveryOptions(select="all"),
)


@dataclass(frozen=True)
class Trial:
    """One candidate's results on all tasks. `tokens` is the mean length of the delivered text."""

    delivery: DeliveryOptions
    passed: Sequence[bool]
    tokens: float

    def record(self) -> dict[str, Any]:
        interval = list(wilson_interval(sum(self.passed), len(self.passed)))
        return {
            "settings": delivery_record(self.delivery),
            "score": fmean(self.passed),
            "interval": interval,
            "tokens": self.tokens,
        }


@dataclass(frozen=True)
class Ablation:
    """The effect of one guideline on the `tasks` that got it.

    `fixed` counts those that passed only with it, and `broken` those that passed only without it.
    """

    guideline: Guideline
    tasks: int
    fixed: int
    broken: int

    @property
    def is_dropped(self) -> bool:
        """Whether the guideline did not help. One that no task got is untested, and stays."""
        return bool(self.tasks) and self.fixed <= self.broken

    def record(self) -> dict[str, Any]:
        counts = {"tasks": self.tasks, "fixed": self.fixed, "broken": self.broken, "dropped": self.is_dropped}
        return {"id": self.guideline.id, "text": self.guideline.line} | counts


@dataclass(frozen=True)
class Calibration:
    """The best trial's score is the highest of several, so it is optimistic. Measure it again on other tasks."""

    model: str
    tasks: int
    trials: list[Trial]
    ablations: Sequence[Ablation] = ()

    @property
    def best(self) -> Trial:
        return _best_of(self.trials)


def calibrate(job: Calibrate, progress: Progress = silent, generator: Generator | None = None) -> Calibration:
    """Try each candidate on the tasks and save the best. A `generator` takes the place of the job's own.

    The tasks become held out, so no later build learns from them.
    """
    store, models, tasks = Path(job.store), job.models, job.read(job.input, QUESTION, progress).items
    require_writable(store)
    playbook, unvouched = _read_store(store, tasks)
    candidates = list(dict.fromkeys([_NO_GUIDELINES, *map(job.over, _CANDIDATES)]))
    with Runtime(models, progress) as runtime:
        is_built_in = generator is None and job.generator is None
        tester = _Tester(generator or open_generator(job, runtime, tasks), tasks, progress)
        model = model_label(models.model or (runtime.files("model").location if is_built_in else "generator"))
        deliverer = Deliverer(playbook, runtime, token_counter(runtime, is_built_in))
        trials, ablations = tester.trials(deliverer, candidates), list[Ablation]()
        if job.drop and (delivering := [trial for trial in trials if trial.tokens]):
            ablations = tester.ablations(deliverer, _best_of(delivering).delivery, unvouched)
        if dropped := [ablation.guideline.id for ablation in ablations if ablation.is_dropped]:
            rest = [guideline for guideline in playbook.guidelines if guideline.id not in dropped]
            fitted = FittedPlaybook(replace(playbook, guidelines=rest))
            trials = tester.trials(Deliverer(playbook, runtime, deliverer.count, fitted=fitted), candidates)
    best = _best_of(trials).delivery
    if best == _NO_GUIDELINES:
        progress(Note(f"no setting beat having no guidelines, so only pinned ones will go to {model}", warning=True))

    def save(draft: Draft) -> None:
        # The model's entry goes last, since the latest calibration serves a reader that names no model.
        others = {name: saved for name, saved in (draft.option("delivery") or {}).items() if name != model}
        draft.set("delivery", others | {model: delivery_record(best)})
        if dropped:
            draft.set(UNHELPFUL, sorted({*(draft.option(UNHELPFUL) or ()), *dropped}))
        hold_out(draft, [task.text for task in tasks])

    change(store, save)
    return Calibration(model, len(tasks), trials, ablations)


def _read_store(path: Path, tasks: Sequence[Question]) -> tuple[Playbook, list[Guideline]]:
    """Return the playbook, and those of its usable guidelines that no person has vouched for.

    A store that learned from any of the tasks is refused.
    """
    with GuidelineStore(path) as store:
        playbook, counted = read_playbook(store), counted_episodes(store)
        vouched_for = {decision.id for decision in read_decisions(store) if decision.status}
        learned = {name for id, identity in all_identities(store).items() if id in counted for name in identity.names}
    if seen := [task.id for task in tasks if task_hash(task.text) in learned]:
        raise InputError(f"{path} learned from {len(seen)} of these tasks, such as {seen[0]}; use held-out ones")
    if not playbook.usable():
        raise InputError(f"{path} has no guideline to deliver")
    return playbook, [guideline for guideline in playbook.usable() if vouched_for.isdisjoint(guideline.aliases)]


def _best_of(trials: Sequence[Trial]) -> Trial:
    """Return the trial with the highest score, and among equal scores the one with the fewest tokens."""
    return min(trials, key=lambda trial: (-sum(trial.passed), trial.tokens))


class _Tester:
    """Attempts a task only once for each text of guidelines, since different settings often deliver the same text."""

    def __init__(self, generator: Generator, tasks: Sequence[Question], progress: Progress) -> None:
        self._generator, self._tasks, self._progress = generator, tasks, progress
        self._passed: dict[tuple[int, str], bool] = {}

    def trials(self, deliverer: Deliverer, candidates: Sequence[DeliveryOptions]) -> list[Trial]:
        trials: list[Trial] = []
        for delivery in candidates:
            self._progress(Step("calibrating", len(trials), len(candidates)))
            deliveries = deliverer.deliver([task.text for task in self._tasks], delivery)
            passed = self._attempt(dict(enumerate(delivered.text for delivered in deliveries)))
            trials.append(Trial(delivery, passed, fmean(delivered.tokens for delivered in deliveries)))
        self._progress(Step("calibrating", len(candidates), len(candidates)))
        return trials

    def ablations(self, deliverer: Deliverer, delivery: DeliveryOptions, tested: Sequence[Guideline]) -> list[Ablation]:
        """Test the weakest guideline first, and leave it out of later tests if it is dropped.

        So of two guidelines that say the same, one is kept.
        """
        deliveries = deliverer.deliver([task.text for task in self._tasks], delivery)
        given = [{guideline.id: guideline.line for guideline in delivered.guidelines} for delivered in deliveries]
        ablations: list[Ablation] = []
        for guideline in reversed(tested):
            self._progress(Step("testing each guideline", len(ablations), len(tested)))
            having = {index: lines for index, lines in enumerate(given) if guideline.id in lines}
            lacking = {
                index: {id: line for id, line in lines.items() if id != guideline.id} for index, lines in having.items()
            }
            with_it, without = (
                self._attempt({index: as_text([*lines.values()]) for index, lines in side.items()})
                for side in (having, lacking)
            )
            outcomes = list(zip(with_it, without, strict=True))
            ablations.append(
                Ablation(guideline, len(having), outcomes.count((True, False)), outcomes.count((False, True)))
            )
            if ablations[-1].is_dropped:
                given = [lacking.get(index, lines) for index, lines in enumerate(given)]
        self._progress(Step("testing each guideline", len(tested), len(tested)))
        return ablations[::-1]

    def _attempt(self, texts: Mapping[int, str]) -> list[bool]:
        """Return whether each task passed. `texts` maps the indexes of some tasks to the guidelines to give them."""
        new = [key for key in texts.items() if key not in self._passed]
        tasks = [self._tasks[index] for index, _ in new]
        episodes = self._generator(tasks, [text for _, text in new]) if new else []
        for key, task, episode in zip(new, tasks, episodes, strict=True):
            if episode.outcome not in (SUCCESS, FAILURE):
                why = episode.status or "its log has no reward, and the task no answers"
                raise ModelError(f"the generator gave no outcome for task {task.id}, so nothing was saved: {why}")
            self._passed[key] = episode.outcome == SUCCESS
        return [self._passed[key] for key in texts.items()]
