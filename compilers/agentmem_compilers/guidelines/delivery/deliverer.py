"""A store, its calibration and its models, ready to deliver for any task."""

from collections.abc import Callable, Sequence
from functools import cached_property
from pathlib import Path

from agentmem_compilers.guidelines.asking.caller import Caller, ReplySpec, list_of, object_of
from agentmem_compilers.guidelines.delivery.fitting import Fitted, fit_to_project
from agentmem_compilers.guidelines.delivery.index import GuidelineIndex
from agentmem_compilers.guidelines.delivery.selection import Delivered, as_text, fit, priority
from agentmem_compilers.guidelines.intake.cleaning import clipped
from agentmem_compilers.guidelines.settings import DEFAULT_BUDGET, DEFAULT_DELIVERY, CallSettings, Delivery
from agentmem_compilers.guidelines.tokens import estimate_tokens
from agentmem_compilers.models.runtime import Runtime
from agentmem_compilers.models.settings import ModelSettings
from agentmem_compilers.progress import Note, Progress, silent
from agentmem_stores.errors import ModelError
from agentmem_stores.guidelines.database import GuidelineStore, require_guideline_store
from agentmem_stores.guidelines.playbook import Playbook, read_playbook
from agentmem_stores.guidelines.records import Guideline
from agentmem_stores.privacy.redaction import redacted

_SHORTLIST, _TASK_CHARACTERS = 30, 2000
_PICKING = (
    "You are given numbered guidelines and a task. Pick the guidelines that would help with that task, the most useful "
    'first. Reply with JSON only, such as {"numbers": [4, 1]}, or with an empty list if none applies.'
)


class Deliverer:
    """Budgets are counted by `count`, the reading model's tokenizer where that is known.

    If a `fitted` part of the playbook is given, nothing else is delivered.
    """

    def __init__(
        self,
        playbook: Playbook,
        runtime: Runtime,
        count: Callable[[str], int],
        calibrated: Delivery | None = None,
        fitted: Fitted | None = None,
    ) -> None:
        self.playbook, self.runtime, self.count = playbook, runtime, count
        self.defaults = (calibrated or Delivery()).over(DEFAULT_DELIVERY)
        fitted = fitted or Fitted(playbook)
        self._usable, self._withheld = fitted.playbook.usable(), fitted.playbook.withheld() | fitted.reasons()

    @classmethod
    def open(
        cls,
        path: Path,
        runtime: Runtime,
        count: Callable[[str], int],
        model: str | None,
        repo: str | Path | None = None,
    ) -> "Deliverer":
        """With the calibration for `model`; if no model is named, with the latest."""
        with GuidelineStore(path) as store:
            playbook, saved = read_playbook(store), store.option("delivery") or {}
        for warning in [*playbook.warnings, *[f"{path} has no guideline to deliver"] * (not playbook.usable())]:
            runtime.progress(Note(warning, warning=True))
        entry = saved.get(model_label(model)) if model else next(reversed(saved.values()), None)
        fitted = fit_to_project(playbook, repo)
        for note in (note for note in fitted.notes() if note.warning):
            runtime.progress(note)
        return cls(playbook, runtime, count, entry and Delivery(**entry), fitted)

    @cached_property
    def index(self) -> GuidelineIndex:
        return GuidelineIndex(self.playbook, self.runtime)

    def needs_vectors(self, delivery: Delivery) -> bool:
        chosen = delivery.over(self.defaults)
        return bool(self._usable and chosen.select != "all" and chosen.top)

    def deliver(self, tasks: Sequence[str], delivery: Delivery) -> list[Delivered]:
        chosen = delivery.over(self.defaults)
        if chosen.select == "all":
            return [self._fitted(self._usable, [], chosen.budget, self._withheld)] * len(tasks)
        earned = [
            own for own in self._usable if not own.pinned and own.tasks >= (chosen.core_tasks or 0) and own.weight > 0
        ]
        core = [own for own in self._usable if own.pinned] + earned[: chosen.core]
        budget = DEFAULT_BUDGET if chosen.budget is None else chosen.budget
        deliveries = []
        cosines = self.index.cosines(tasks, chosen.floor or 0) if self.needs_vectors(chosen) else [{}] * len(tasks)
        for task, relevant in zip(tasks, cosines, strict=True):
            withheld = {id: reason for id, reason in self._withheld.items() if id in relevant}
            deliveries.append(self._fitted(core, self._picks(task, relevant, chosen), budget, withheld))
        return deliveries

    def _picks(self, task: str, cosines: dict[str, float], chosen: Delivery) -> list[Guideline]:
        """A pick that is in the core already takes its place among them, and no less relevant one moves up."""
        candidates = [own for own in self._usable if own.id in cosines]
        by_priority = chosen.select == "priority"
        candidates.sort(key=lambda own: -(priority(own, cosines[own.id]) if by_priority else cosines[own.id]))
        if chosen.select == "llm" and candidates:
            candidates = self._ask_model(task, candidates[:_SHORTLIST], chosen.top or 0)
        return candidates[: chosen.top]

    def _ask_model(self, task: str, candidates: list[Guideline], top: int) -> list[Guideline]:
        caller = Caller(self.runtime, CallSettings(reply_tokens=128))
        numbers = list_of({"type": "integer", "minimum": 1, "maximum": len(candidates)}, min(top, len(candidates)))
        spec, ending = (
            ReplySpec(_PICKING, "numbers", object_of(numbers=numbers)),
            f"\nTask: {clipped(redacted(task), _TASK_CHARACTERS)}",
        )
        lines = [f"{number}. {own.line}" for number, own in enumerate(candidates, 1)]
        while len(lines) > 1 and caller.count("\n".join([*lines, ending])) > caller.token_budget(spec):
            lines.pop()
        answer = caller.ask(spec, "\n".join([*lines, ending]), cached=False)
        if answer.value is None:
            raise ModelError(f"{caller.model_name} picked no guidelines: {answer.problem}")
        picked = (number for number in answer.value["numbers"] if type(number) is int and 1 <= number <= len(lines))
        return [candidates[number - 1] for number in dict.fromkeys(picked)]

    def _fitted(
        self, core: Sequence[Guideline], picks: Sequence[Guideline], budget: int | None, withheld: dict[str, str]
    ) -> Delivered:
        kept, dropped = fit(core, picks, budget, self.count)
        text = as_text([own.line for own in kept])
        return Delivered(text, self.count(text), kept, dict.fromkeys((own.id for own in dropped), "budget") | withheld)


def model_label(name: str) -> str:
    """What a calibration is saved under. A folder is known by its name, so that it can move."""
    return Path(name).resolve().name if Path(name).is_dir() else name.partition("@")[0]


def deliver(
    store: Path,
    tasks: Sequence[str],
    delivery: Delivery,
    models: ModelSettings,
    progress: Progress = silent,
    *,
    repo: str | Path | None = None,
) -> list[Delivered]:
    """Tokens are those of `models.model` if it is a local one, whose weights are not loaded; else an estimate."""
    with Runtime(models, progress) as runtime:
        require_guideline_store(store)
        return Deliverer.open(store, runtime, token_counter(runtime), models.model, repo).deliver(tasks, delivery)


def token_counter(runtime: Runtime, is_reader: bool = False) -> Callable[[str], int]:
    """`is_reader` says that the runtime's model reads the guidelines, even if it is only the default."""
    if not runtime.settings.is_local or not (runtime.settings.model or is_reader):
        return estimate_tokens
    from agentmem_compilers.models.loading import load_chat

    chat = load_chat(runtime.files("model"), runtime.settings)[0]
    return lambda text: len(chat.encode_text(text))
