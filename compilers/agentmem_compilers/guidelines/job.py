"""Extracting, evolving and delivering guidelines: running each job, and what it prints."""

from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from agentmem_compilers.guidelines.options import DeliveryOptions, EvolveOptions, ExtractOptions, Repo, StoreArgument
from agentmem_compilers.jobs.build import Build, BuildContext
from agentmem_compilers.jobs.flags import Flag, valid_text
from agentmem_compilers.jobs.options import CommonOptions, ProgressOptions
from agentmem_compilers.progress import Note, Progress
from agentmem_stores.errors import InputError

if TYPE_CHECKING:
    from agentmem_compilers.guidelines.attempting.evolve import EvolvePlan, EvolveResult
    from agentmem_compilers.guidelines.build import ExtractPlan, ExtractResult
    from agentmem_compilers.guidelines.delivery.deliverer import Delivered


class ExtractGuidelines(ExtractOptions, Build["ExtractPlan", "ExtractResult"]):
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

    def summary(self, result: "ExtractResult") -> Iterator[str]:
        read = (
            f"{result.episodes:,} episodes ({result.new_episodes:,} new; {result.successes:,} passed, "
            f"{result.failures:,} failed), {result.tool_calls:,} tool calls"
        )
        if self.dry_run:
            yield f"{read}; would make {result.estimated_calls:,} model calls, of {result.estimated_tokens:,} tokens"
        else:
            total = f"{result.guidelines + result.held:,} guidelines ({result.added:,} new)"
            yield f"{self.target}: {total}, {read}, {result.model_calls:,} model calls{waiting_for_review(result.held)}"

    def left_undone(self, result: "ExtractResult") -> str | None:
        counts = f"{len(result.unfinished):,} of {len(result.extractions):,} episode(s) are left for the next run"
        return next((f"{counts}; {report.source}: {report.problem}" for report in result.unfinished), None)


class Evolve(EvolveOptions, Build["EvolvePlan", "EvolveResult"]):
    """The attempts are cited under the name of the file of `tasks`, and forgetting that file erases them."""

    example = (
        'agentmem evolve tasks.jsonl --out rules\nagentmem evolve tasks.jsonl --out rules --generator "python agent.py"'
    )
    usual_flags = ("--out", "--generator", "--epochs", "--model")

    def plan(self, context: BuildContext) -> "EvolvePlan":
        from agentmem_compilers.guidelines.attempting.evolve import plan_evolution

        return plan_evolution(self, context)

    def run(self, plan: "EvolvePlan", context: BuildContext) -> "EvolveResult":
        from agentmem_compilers.guidelines.attempting.evolve import evolve

        return evolve(plan, context.progress)

    def summary(self, result: "EvolveResult") -> Iterator[str]:
        changes = ", ".join(f"{count} {name}" for name, count in sorted(result.applied.items())) or "no changes"
        attempts = f"{result.attempts:,} attempts ({result.successes:,} passed; {result.done:,} more done earlier)"
        waiting = waiting_for_review(result.held)
        yield f"{self.target}: {result.guidelines:,} guidelines after {attempts}; {changes}{waiting}"

    def left_undone(self, result: "EvolveResult") -> str | None:
        count = f"{len(result.unfinished):,} attempt(s) are left for the next run"
        return f"{count}; {result.unfinished[0]}" if result.unfinished else None


@dataclass(frozen=True, kw_only=True)
class Deliver(DeliveryOptions, CommonOptions, ProgressOptions):
    """From Python, `task` may also be several tasks."""

    store: StoreArgument = field(kw_only=False)
    task: Annotated[
        str | Iterable[str], Flag("What the agent is about to do, or - to read it from stdin.", is_argument=True)
    ] = field(kw_only=False)
    repo: Repo = None

    def run(self, progress: Progress) -> "list[Delivered]":
        """Return what is delivered for each task. A local `model` lends its tokenizer, and its weights stay unread."""
        from agentmem_compilers.guidelines.delivery.deliverer import Deliverer
        from agentmem_compilers.models.hub import find_artifact
        from agentmem_compilers.models.runtime import Runtime
        from agentmem_compilers.models.tokens import token_counter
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


def waiting_for_review(held: int) -> str:
    """The end of a summary line."""
    return f"; {held:,} wait for review" if held else ""
