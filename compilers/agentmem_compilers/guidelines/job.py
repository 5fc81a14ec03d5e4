"""The guideline method's jobs: extracting, evolving, importing, calibrating and delivering."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from agentmem_compilers.guidelines.options import CallOptions, DeliveryOptions, GeneratorOptions, Repo
from agentmem_compilers.jobs.build import Build, BuildContext
from agentmem_compilers.jobs.flags import Flag, PathLike, Paths, Texts, as_texts, valid_text
from agentmem_compilers.jobs.options import CommonOptions, ProgressOptions
from agentmem_compilers.progress import Note, Progress
from agentmem_stores.errors import InputError

if TYPE_CHECKING:
    from agentmem_compilers.guidelines.attempting.evolve import EvolvePlan, EvolveResult
    from agentmem_compilers.guidelines.build import ExtractPlan, ExtractResult
    from agentmem_compilers.guidelines.delivery.deliverer import Delivered
    from agentmem_compilers.guidelines.editing import ImportResult

_Store = Annotated[PathLike, Flag("A guideline store.", is_argument=True)]
_Out = Annotated[PathLike, Flag("The guideline store to create or add to.")]
_Hold = Annotated[bool, Flag("Hold new guidelines until `review` approves them.")]
_Redact = Annotated[Texts | None, Flag("Also redact what this matches; repeatable.", "REGEX")]


@dataclass(frozen=True, kw_only=True)
class ExtractGuidelines(CallOptions, Build["ExtractPlan", "ExtractResult"]):
    """Learn guidelines from the logs that an agent already writes.

    Returns:
        Counts of the `episodes` read, the store's `guidelines`, those `added`, and `model_calls`; and `skipped`.

    Example:
        learned = agentmem.extract_guidelines("logs/", out="rules", no_model=True)
        print(learned.guidelines, "guidelines from", learned.episodes, "runs")
    """

    example = (
        "agentmem extract-guidelines logs/ --out rules --no-model\n"
        "agentmem extract-guidelines logs/ --out rules --model qwen3 --base-url http://localhost:8000/v1"
        " --max-calls 200"
    )
    usual_flags = ("--out", "--no-model", "--outcomes", "--model", "--base-url", "--dry-run")

    logs: Annotated[Paths, Flag("Log files, folders, - or other guideline stores.", "LOGS...", is_argument=True)] = (
        field(kw_only=False)
    )
    out: _Out
    no_model: Annotated[bool, Flag("Mine errors, corrections and trials with code alone.")] = False
    mine: Annotated[bool, Flag("Mine them beside asking the model.")] = False
    whole_episodes: Annotated[bool, Flag("Show the model all steps, not excerpts.")] = False
    dry_run: Annotated[bool, Flag("Only read the logs, and estimate calls and tokens.")] = False
    outcomes: Annotated[PathLike | None, Flag("A table of outcomes, or a SWE-bench report.")] = None
    held_out: Annotated[PathLike | None, Flag("Ids or texts of tasks never to learn from.")] = None
    review: Annotated[PathLike | None, Flag("The review file. Default: review.yaml in the store.")] = None
    redact: _Redact = None
    hold: _Hold = False
    prune: Annotated[bool, Flag("Retract stored episodes that are not in these logs.")] = False
    merge: Annotated[
        str | None,
        Flag(
            "words, encoder or model. Default: encoder; with --no-model, words.", choices=("words", "encoder", "model")
        ),
    ] = None
    per_episode: Annotated[int, Flag("Most guidelines that the model writes for an episode.", within=(1, 20))] = 3
    min_guidelines: Annotated[int | None, Flag("Fail if the store would have fewer.")] = None
    min_yield: Annotated[float | None, Flag("Fail if a smaller share of episodes gives one.", within=(0, 1))] = None

    def __post_init__(self) -> None:
        super().__post_init__()
        needing_a_model = {
            "--merge model": self.merge == "model",
            "--min-yield": self.min_yield is not None,
            "--whole-episodes": self.whole_episodes,
        }
        for flag, is_given in needing_a_model.items():
            if is_given and self.no_model:
                raise InputError(f"{flag} cannot go with --no-model")
        _require_patterns(self.redact)

    @property
    def target(self) -> Path:
        return Path(self.out)

    def plan(self, context: BuildContext) -> "ExtractPlan":
        from agentmem_compilers.guidelines.build import plan_extraction

        return plan_extraction(self, context)

    def run(self, plan: "ExtractPlan", context: BuildContext) -> "ExtractResult":
        result = plan.rehearse() if self.dry_run else plan.update_store()
        context.read.extend(result.read)
        if not self.dry_run and not result.added:
            is_empty = not result.guidelines and not result.held
            context.progress(Note("nothing was learned from these logs" if is_empty else "no new guidelines", is_empty))
        return result

    def record(self, result: "ExtractResult") -> Mapping[str, object]:
        return result.record()

    def summary(self, result: "ExtractResult") -> Iterator[str]:
        read = (
            f"{result.episodes:,} episodes ({result.new_episodes:,} new; {result.successes:,} passed, "
            f"{result.failures:,} failed), {result.tool_calls:,} tool calls"
        )
        if self.dry_run:
            yield f"{read}; would make {result.estimated_calls:,} model calls, of {result.estimated_tokens:,} tokens"
        else:
            total = f"{result.guidelines + result.held:,} guidelines ({result.added:,} new)"
            yield f"{self.target}: {total}, {read}, {result.model_calls:,} model calls{_waiting(result.held)}"

    def left_undone(self, result: "ExtractResult") -> str | None:
        counts = f"{len(result.unfinished):,} of {len(result.extractions):,} episode(s) are left for the next run"
        return next((f"{counts}; {report.source}: {report.problem}" for report in result.unfinished), None)


@dataclass(frozen=True, kw_only=True)
class Evolve(GeneratorOptions, DeliveryOptions, CallOptions, Build["EvolvePlan", "EvolveResult"]):
    """The attempts are cited under the name of the file of `tasks`, and forgetting that file erases them."""

    example = (
        'agentmem evolve tasks.jsonl --out rules\nagentmem evolve tasks.jsonl --out rules --generator "python agent.py"'
    )
    usual_flags = ("--out", "--generator", "--epochs", "--model")

    tasks: Annotated[PathLike, Flag("Question records.", is_argument=True)] = field(kw_only=False)
    out: _Out
    epochs: Annotated[int, Flag("Attempts at each task, counting those of earlier runs.", within=(1, 1000))] = 1
    hold: _Hold = False
    redact: _Redact = None
    force: bool = False  # not a flag here: an attempt is never made again, and more `epochs` ask for new ones

    def __post_init__(self) -> None:
        super().__post_init__()
        _require_patterns(self.redact)

    @property
    def target(self) -> Path:
        return Path(self.out)

    def plan(self, context: BuildContext) -> "EvolvePlan":
        from agentmem_compilers.guidelines.attempting.evolve import plan_evolution

        return plan_evolution(self, context)

    def run(self, plan: "EvolvePlan", context: BuildContext) -> "EvolveResult":
        from agentmem_compilers.guidelines.attempting.evolve import evolve

        return evolve(plan, context.progress)

    def record(self, result: "EvolveResult") -> Mapping[str, object]:
        return vars(result)

    def summary(self, result: "EvolveResult") -> Iterator[str]:
        changes = ", ".join(f"{count} {name}" for name, count in sorted(result.applied.items())) or "no changes"
        attempts = f"{result.attempts:,} attempts ({result.successes:,} passed; {result.done:,} more done earlier)"
        yield f"{self.target}: {result.guidelines:,} guidelines after {attempts}; {changes}{_waiting(result.held)}"

    def left_undone(self, result: "EvolveResult") -> str | None:
        count = f"{len(result.unfinished):,} attempt(s) are left for the next run"
        return f"{count}; {result.unfinished[0]}" if result.unfinished else None


@dataclass(frozen=True, kw_only=True)
class ImportPlaybook(CommonOptions):
    playbook: Annotated[PathLike, Flag("An ACE playbook, or -.", is_argument=True)] = field(kw_only=False)
    out: _Out
    hold: _Hold = False
    no_model: Annotated[bool, Flag("Download nothing to find names, and so hold new bullets.")] = False

    def summary(self, result: "ImportResult") -> str:
        bullets = f"{result.added:,} added, {result.known:,} known already"
        return f"{self.out}: {result.guidelines:,} guidelines; {bullets}{_waiting(result.held)}"


@dataclass(frozen=True, kw_only=True)
class Calibrate(GeneratorOptions, DeliveryOptions):
    """A delivery option that is given, such as a budget, holds for every setting that is tried."""

    store: _Store = field(kw_only=False)
    input: Annotated[PathLike, Flag("Question records that the store has not learned from.")]
    drop: Annotated[bool, Flag("Also test each guideline, and hold back those that do not help.")] = False


@dataclass(frozen=True, kw_only=True)
class Deliver(DeliveryOptions, CommonOptions, ProgressOptions):
    """From Python, `task` may also be several tasks."""

    store: _Store = field(kw_only=False)
    task: Annotated[
        str | Iterable[str], Flag("What the agent is about to do, or - to read it from stdin.", is_argument=True)
    ] = field(kw_only=False)
    repo: Repo = None

    def run(self, progress: Progress) -> "list[Delivered]":
        """Return what is delivered for each task. A local `model` lends its tokenizer, and its weights stay unread."""
        from agentmem_compilers.guidelines.delivery.deliverer import Deliverer
        from agentmem_compilers.guidelines.tokens import token_counter
        from agentmem_compilers.models.hub import find_artifact
        from agentmem_compilers.models.runtime import Runtime
        from agentmem_stores.guidelines.database import require_guideline_store

        tasks, store = self._tasks(), find_artifact(Path(self.store), progress)
        with Runtime(self.models, progress) as runtime:
            require_guideline_store(store)  # a bad path fails before a tokenizer is fetched
            deliverer = Deliverer.open(store, runtime, token_counter(runtime), runtime.settings.model, self.repo)
            deliveries = deliverer.deliver(tasks, self)
        reasons = Counter(reason for delivered in deliveries for reason in delivered.reasons.values())
        for reason, count in reasons.items():
            progress(Note(f"{count:,} guideline(s) were dropped ({reason}); --json lists them", reason == "budget"))
        return deliveries

    def _tasks(self) -> list[str]:
        from agentmem_stores.sources.text import STDIN, read_text

        given = read_text(STDIN, self.encoding) if self.task == "-" else self.task
        tasks = [valid_text(task, "the question").strip() for task in ([given] if isinstance(given, str) else given)]
        if not all(tasks):
            raise InputError("the question is empty")
        return tasks


def _require_patterns(patterns: Texts | None) -> None:
    for pattern in as_texts(patterns):
        try:
            if re.fullmatch(pattern, ""):
                raise InputError(f"--redact {pattern!r} matches empty text")
        except (re.error, OverflowError, RecursionError) as error:
            raise InputError(f"--redact {pattern!r} is not a regular expression: {error}") from error


def _waiting(held: int) -> str:
    """The end of a summary line."""
    return f"; {held:,} wait for review" if held else ""
