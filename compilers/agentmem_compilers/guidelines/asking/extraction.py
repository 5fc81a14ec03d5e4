"""What both kinds of extraction share: choosing the episodes that a model must read, and reporting on each."""

from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field
from typing import Any, ClassVar

from agentmem_compilers.guidelines.asking.caller import Caller
from agentmem_compilers.guidelines.intake.guards import WITHHELD
from agentmem_stores.guidelines.database import Draft
from agentmem_stores.guidelines.episodes import read_run, tasks_and_outcomes
from agentmem_stores.guidelines.findings import replace_findings
from agentmem_stores.guidelines.processing import episode_recipes, set_recipe
from agentmem_stores.guidelines.records import Finding, Run
from agentmem_stores.hashing import content_hash
from agentmem_stores.sources.trajectories.episode import FAILURE, SUCCESS, USER

_OTHER_OUTCOME = {SUCCESS: FAILURE, FAILURE: SUCCESS}


@dataclass
class EpisodeReport:
    """What became of one episode. `left_out` and `shortened` count steps that did not fit the context whole.

    `moments` counts the excerpts that the model was to word. It is None where the model read the whole episode.
    """

    episode: str
    source: str
    compared_with: str | None = None
    calls: int = 0
    left_out: int = 0
    shortened: int = 0
    kept: int = 0
    rejected: list[dict[str, Any]] = field(default_factory=list)
    problem: str | None = None
    moments: int | None = None


class Extraction(ABC):
    """A model reads each episode once.

    A later trial is compared with the episode, but does not cause a second reading.
    """

    _RECIPE_TAG: ClassVar[tuple[str, ...]] = ()

    def __init__(self, draft: Draft, caller: Caller, counted: Collection[str], per_episode: int, force: bool) -> None:
        self._draft, self._caller, self._counted, self._per_episode, self._force = (
            draft,
            caller,
            counted,
            per_episode,
            force,
        )
        self._recipe = content_hash(caller.key, per_episode, *self._RECIPE_TAG)
        # An episode that this model has read whole keeps its guidelines, and costs no new call.
        self._current_recipes = {self._recipe, content_hash(caller.key, per_episode)}
        self._trials: defaultdict[tuple[str, str], list[str]] = defaultdict(list)
        for id, task, outcome in tasks_and_outcomes(draft):
            self._trials[task, outcome] += [id] if id in counted else []

    def pending(self, ids: Collection[str]) -> list[str]:
        """Return the episodes that the model has yet to read, except those where the agent did nothing or the
        infrastructure failed.
        """
        rows = episode_recipes(self._draft)
        given = ((id, recipe) for id, recipe in rows if id in ids and id in self._counted)
        stale = (id for id, recipe in given if self._force or recipe not in self._current_recipes)
        return [
            id for id in stale if any(s.kind not in (USER, WITHHELD) for s in read_run(self._draft, id).episode.steps)
        ]

    @abstractmethod
    def estimate(self, ids: Collection[str]) -> tuple[int, int]:
        """Return the least number of calls and prompt tokens that `run` would need, without loading a model."""

    @abstractmethod
    def run(self, ids: Collection[str]) -> list[EpisodeReport]: ...

    def _other_trial(self, run: Run) -> Run | None:
        others = self._trials[run.task, _OTHER_OUTCOME.get(run.episode.outcome, "")]
        return read_run(self._draft, others[0]) if others else None

    def _store(self, episode: str, findings: Iterable[Finding]) -> None:
        replace_findings(self._draft, episode, findings)
        set_recipe(self._draft, episode, self._recipe)
