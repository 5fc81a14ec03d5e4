"""What both kinds of extraction share: choosing the episodes to read, reporting on each, and checking advice."""

import re
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar

from agentmem_compilers.guidelines.asking.caller import JsonCaller
from agentmem_compilers.guidelines.intake.cleaning import WITHHELD, objection
from agentmem_stores.guidelines.database import Draft
from agentmem_stores.guidelines.episodes import episode_recipes, read_run, set_recipe, tasks_and_outcomes
from agentmem_stores.guidelines.findings import replace_findings
from agentmem_stores.guidelines.records import TYPES, Finding, Run, one_line
from agentmem_stores.hashing import content_hash
from agentmem_stores.privacy.redaction import PLACEHOLDER, redacted
from agentmem_stores.sources.trajectories.episode import FAILURE, SUCCESS, USER

MAX_TEXT = 600
_MAX_TRIGGER = 300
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

    def __init__(
        self, draft: Draft, caller: JsonCaller, counted: Collection[str], per_episode: int, force: bool
    ) -> None:
        self._draft, self._caller, self._counted = draft, caller, counted
        self._per_episode, self._force = per_episode, force
        self._recipe = content_hash(caller.key, per_episode, *self._RECIPE_TAG)
        # An episode that this model has read whole keeps its guidelines, and costs no new call.
        self._current_recipes = {self._recipe, content_hash(caller.key, per_episode)}
        self._trials: defaultdict[tuple[str, str], list[str]] = defaultdict(list)
        for id, task, outcome in tasks_and_outcomes(draft):
            if id in counted:
                self._trials[task, outcome].append(id)

    def pending(self, ids: Collection[str]) -> list[str]:
        """Return the episodes that the model has yet to read.

        It reads none in which the agent did nothing or the infrastructure failed.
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


def checked_advice(proposal: Any, runs: Sequence[Run]) -> tuple[str, str, str]:
    """Return a proposal's text, trigger and type, or raise ValueError with the reason to drop it."""
    if not isinstance(proposal, dict):
        raise ValueError("it is not an object")
    text, trigger, kind = (redacted(text_field(proposal, name)) for name in ("text", "trigger", "type"))
    if kind.lower() not in TYPES:
        raise ValueError(f"field type must be one of {', '.join(TYPES)}")
    if len(re.findall(r"[a-z]+|[^\W\da-z]", text.lower())) < 2 or len(text) > MAX_TEXT or len(trigger) > _MAX_TRIGGER:
        raise ValueError("field text is missing, or it or the trigger is too long")
    if "\ufffd" in text + trigger:
        raise ValueError("it has a broken character")
    if re.search(PLACEHOLDER, text):
        raise ValueError("it is about one person or secret")
    if reason := objection(text, runs) or objection(trigger, ()):
        raise ValueError(f"it is {reason}")
    return text, trigger, kind.lower()


def text_field(proposal: dict[str, Any], name: str) -> str:
    return one_line(value) if isinstance(value := proposal.get(name), str) else ""
