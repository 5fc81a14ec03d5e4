"""Trying delivery settings on held-out tasks, and saving the best for the model that was tried."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from statistics import fmean
from typing import Any

from agentmem_compilers.guidelines.delivery.deliverer import Deliverer, model_label, token_counter
from agentmem_compilers.guidelines.intake.episodes import counted_episodes, identities
from agentmem_compilers.guidelines.intake.identity import task_name
from agentmem_compilers.guidelines.intake.reading import hold_out
from agentmem_compilers.guidelines.settings import Delivery
from agentmem_compilers.metrics import wilson_interval
from agentmem_compilers.models.runtime import Runtime
from agentmem_compilers.models.settings import ModelSettings
from agentmem_compilers.progress import Note, Progress, Step, silent
from agentmem_compilers.workflows.generators import Generator, GeneratorSettings
from agentmem_stores.atomic import require_writable
from agentmem_stores.errors import InputError, ModelError
from agentmem_stores.guidelines.database import Draft, GuidelineStore, change
from agentmem_stores.guidelines.playbook import read_playbook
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
    """Whatever `fixed` sets, such as a budget, holds for every candidate."""

    store: Path
    fixed: Delivery = field(default_factory=Delivery)
    candidates: Sequence[Delivery] = CANDIDATES
    generator: GeneratorSettings = field(default_factory=GeneratorSettings)
    models: ModelSettings = field(default_factory=ModelSettings)


@dataclass(frozen=True)
class Trial:
    """`tokens` is the mean of the guidelines' text."""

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
class Calibration:
    """The best trial's score is the highest of several, so it flatters; measure it again on other tasks."""

    model: str
    trials: list[Trial]

    @property
    def best(self) -> Trial:
        """Of equal scores, the one with the fewest tokens."""
        return min(self.trials, key=lambda trial: (-sum(trial.passed), trial.tokens))


def calibrate(
    tasks: Sequence[Question],
    settings: CalibrateSettings,
    progress: Progress = silent,
    generator: Generator | None = None,
) -> Calibration:
    """Its tasks become held out, so that no later build learns from them."""
    require_writable(settings.store)
    with GuidelineStore(settings.store) as store:
        playbook, counted = read_playbook(store), counted_episodes(store)
        learned = {name for id, own in identities(store).items() if id in counted for name in own.names}
    if seen := [task.id for task in tasks if task_name(task.text) in learned]:
        raise InputError(
            f"{settings.store} learned from {len(seen)} of these tasks, such as {seen[0]}; use held-out ones"
        )
    if not playbook.usable():
        raise InputError(f"{settings.store} has no guideline to deliver")
    with Runtime(settings.models, progress) as runtime:
        is_own = generator is None and settings.generator.command is None
        generator = generator or settings.generator.open(runtime, tasks)
        model = model_label(settings.models.model or (runtime.files("model").location if is_own else "generator"))
        deliverer, trials = Deliverer(playbook, runtime, token_counter(runtime, is_own)), []
        passed: dict[tuple[int, str], bool] = {}  # candidates often give a task the same text
        candidates = list(
            dict.fromkeys(own if own == NONE else settings.fixed.over(own) for own in settings.candidates)
        )
        for done, delivery in enumerate(candidates):
            progress(Step("calibrating", done, len(candidates)))
            deliveries = deliverer.deliver([task.text for task in tasks], delivery)
            keys = list(enumerate(own.text for own in deliveries))
            passed |= _attempt(generator, tasks, [key for key in keys if key not in passed])
            trials.append(Trial(delivery, [passed[key] for key in keys], fmean(own.tokens for own in deliveries)))
        progress(Step("calibrating", len(candidates), len(candidates)))
    calibration = Calibration(model, trials)
    if calibration.best.delivery == NONE:
        progress(Note(f"no setting beat having no guidelines, so only pinned ones will go to {model}", warning=True))

    def save(draft: Draft) -> None:
        others = {name: own for name, own in (draft.option("delivery") or {}).items() if name != model}
        draft.set("delivery", others | {model: calibration.best.delivery.given()})
        hold_out(draft, [task.text for task in tasks])

    change(settings.store, save)
    return calibration


def _attempt(
    generator: Generator, tasks: Sequence[Question], keys: list[tuple[int, str]]
) -> dict[tuple[int, str], bool]:
    episodes = generator([tasks[place] for place, _ in keys], [text for _, text in keys]) if keys else []
    for (place, _), episode in zip(keys, episodes, strict=True):
        if episode.outcome not in (SUCCESS, FAILURE):
            why = episode.status or "its log has no reward, and the task no answers"
            raise ModelError(f"the generator gave no outcome for task {tasks[place].id}, so nothing was saved: {why}")
    return {key: episode.outcome == SUCCESS for key, episode in zip(keys, episodes, strict=True)}
