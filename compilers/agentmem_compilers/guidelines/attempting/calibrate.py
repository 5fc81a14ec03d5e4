"""Trying delivery settings on held-out tasks, and saving the best for the model that was tried."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from statistics import fmean
from typing import Any

from agentmem_compilers.guidelines.attempting.generators import Generator, GeneratorSettings
from agentmem_compilers.guidelines.delivery.deliverer import Deliverer, as_text, model_label
from agentmem_compilers.guidelines.delivery.project import FittedPlaybook
from agentmem_compilers.guidelines.intake.episodes import counted_episodes, task_hash
from agentmem_compilers.guidelines.intake.logs import hold_out
from agentmem_compilers.guidelines.settings import Delivery
from agentmem_compilers.guidelines.tokens import token_counter
from agentmem_compilers.metrics import wilson_interval
from agentmem_compilers.models.runtime import Runtime
from agentmem_compilers.models.settings import ModelSettings
from agentmem_compilers.progress import Note, Progress, Step, silent
from agentmem_stores.atomic import require_writable
from agentmem_stores.errors import InputError, ModelError
from agentmem_stores.guidelines.database import Draft, GuidelineStore, change
from agentmem_stores.guidelines.episodes import all_identities
from agentmem_stores.guidelines.playbook import UNHELPFUL, read_playbook
from agentmem_stores.guidelines.records import Guideline
from agentmem_stores.guidelines.review import read_decisions
from agentmem_stores.sources.questions import Question
from agentmem_stores.sources.trajectories.episode import FAILURE, SUCCESS

NONE = Delivery(select="cosine", core=0, top=0)
CANDIDATES = (
    NONE,
    *(Delivery(select="cosine", core=0, top=top) for top in (1, 3)),
    Delivery(select="cosine", core=2, top=5),
    Delivery(select="priority", core=0, top=3),
    Delivery(select="all"),
)


@dataclass(frozen=True, kw_only=True)
class CalibrateSettings:
    """The fields that `fixed` sets, such as a budget, apply to every candidate.

    With `drop`, each guideline is tested too, and held back if it does not help.
    """

    store: Path
    fixed: Delivery = field(default_factory=Delivery)
    candidates: Sequence[Delivery] = CANDIDATES
    generator: GeneratorSettings = field(default_factory=GeneratorSettings)
    models: ModelSettings = field(default_factory=ModelSettings)
    drop: bool = False


@dataclass(frozen=True)
class Trial:
    """One candidate's results on all tasks. `tokens` is the mean length of the delivered text."""

    delivery: Delivery
    passed: Sequence[bool]
    tokens: float

    def record(self) -> dict[str, Any]:
        interval = list(wilson_interval(sum(self.passed), len(self.passed)))
        return {
            "settings": self.delivery.given(),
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
    trials: list[Trial]
    ablations: Sequence[Ablation] = ()

    @property
    def best(self) -> Trial:
        """The trial with the highest score, and among equal scores the one with the fewest tokens."""
        return min(self.trials, key=lambda trial: (-sum(trial.passed), trial.tokens))


def calibrate(
    tasks: Sequence[Question],
    settings: CalibrateSettings,
    progress: Progress = silent,
    generator: Generator | None = None,
) -> Calibration:
    """Try each candidate on the tasks and save the best.

    The tasks become held out, so no later build learns from them.
    """
    require_writable(settings.store)
    with GuidelineStore(settings.store) as store:
        playbook, counted = read_playbook(store), counted_episodes(store)
        vouched_for = {decision.id for decision in read_decisions(store) if decision.status}
        learned = {name for id, identity in all_identities(store).items() if id in counted for name in identity.names}
    if seen := [task.id for task in tasks if task_hash(task.text) in learned]:
        raise InputError(
            f"{settings.store} learned from {len(seen)} of these tasks, such as {seen[0]}; use held-out ones"
        )
    if not playbook.usable():
        raise InputError(f"{settings.store} has no guideline to deliver")
    with Runtime(settings.models, progress) as runtime:
        is_built_in = generator is None and settings.generator.command is None
        generator = generator or settings.generator.open(runtime, tasks)
        model = model_label(settings.models.model or (runtime.files("model").location if is_built_in else "generator"))
        deliverer = Deliverer(playbook, runtime, token_counter(runtime, is_built_in))
        tester = _Tester(generator, tasks, progress)
        candidates = [
            *dict.fromkeys(
                candidate if candidate == NONE else settings.fixed.over(candidate) for candidate in settings.candidates
            )
        ]
        trials, ablations = tester.trials(deliverer, candidates), list[Ablation]()
        if settings.drop and (delivering := [trial for trial in trials if trial.tokens]):
            tested = [guideline for guideline in playbook.usable() if vouched_for.isdisjoint(guideline.aliases)]
            ablations = tester.ablations(deliverer, Calibration(model, delivering).best.delivery, tested)
        if dropped := [ablation.guideline.id for ablation in ablations if ablation.is_dropped]:
            rest = replace(
                playbook, guidelines=[guideline for guideline in playbook.guidelines if guideline.id not in dropped]
            )
            trials = tester.trials(
                Deliverer(playbook, runtime, deliverer.count, fitted=FittedPlaybook(rest)), candidates
            )
    calibration = Calibration(model, trials, ablations)
    if calibration.best.delivery == NONE:
        progress(Note(f"no setting beat having no guidelines, so only pinned ones will go to {model}", warning=True))

    def save(draft: Draft) -> None:
        others = {name: saved for name, saved in (draft.option("delivery") or {}).items() if name != model}
        draft.set("delivery", others | {model: calibration.best.delivery.given()})
        if dropped:
            draft.set(UNHELPFUL, sorted({*(draft.option(UNHELPFUL) or ()), *dropped}))
        hold_out(draft, [task.text for task in tasks])

    change(settings.store, save)
    return calibration


class _Tester:
    """Attempts a task only once for each text of guidelines, since different settings often deliver the same text."""

    def __init__(self, generator: Generator, tasks: Sequence[Question], progress: Progress) -> None:
        self._generator, self._tasks, self._progress = generator, tasks, progress
        self._passed: dict[tuple[int, str], bool] = {}

    def trials(self, deliverer: Deliverer, candidates: Sequence[Delivery]) -> list[Trial]:
        trials: list[Trial] = []
        for delivery in candidates:
            self._progress(Step("calibrating", len(trials), len(candidates)))
            deliveries = deliverer.deliver([task.text for task in self._tasks], delivery)
            passed = self._attempt(dict(enumerate(delivered.text for delivered in deliveries)))
            trials.append(Trial(delivery, passed, fmean(delivered.tokens for delivered in deliveries)))
        self._progress(Step("calibrating", len(candidates), len(candidates)))
        return trials

    def ablations(self, deliverer: Deliverer, delivery: Delivery, tested: Sequence[Guideline]) -> list[Ablation]:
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
