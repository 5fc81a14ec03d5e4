"""`train-romem`: planning it, running it, and what it prints."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

from agentmem_compilers.jobs.build import Build, BuildContext, Table
from agentmem_compilers.romem.options import RomemOptions, TrainedOperators

if TYPE_CHECKING:
    from agentmem_compilers.romem.build import RomemPlan


class TrainRomem(RomemOptions, Build["RomemPlan", TrainedOperators]):
    """Train the operators that carry notes from any model to any other.

    Returns:
        The `path` and `status`, the `rounds` and the `best_round`, and each reader's `gain` in F1 on held-out tasks.

    Example:
        operators = agentmem.train_romem("tasks.jsonl", pool="pool.yaml", out="operators.safetensors", rounds=1)
        print(operators.gain)
    """

    example = "agentmem train-romem tasks.jsonl --pool pool.yaml --out operators.safetensors --max-minutes 120"
    usual_flags = ("--out", "--pool", "--rounds", "--max-minutes", "--dry-run", "--model")

    def plan(self, context: BuildContext) -> "RomemPlan":
        from agentmem_compilers.romem.build import plan_training

        return plan_training(self, context)

    def run(self, plan: "RomemPlan", context: BuildContext) -> TrainedOperators:
        return plan.estimate() if self.dry_run else plan.train(context.progress)

    def summary(self, result: TrainedOperators) -> Iterator[str | Table]:
        if result.status == "estimated":
            yield f"{result.tasks:,} tasks: up to about {result.estimated_calls:,} calls"
            return
        yield f"{result.path}: {result.status}, with round {result.best_round} of {len(result.rounds)}"
        rows = [(reader, f"{gain:+.3f}") for reader, gain in result.gain.items()]
        yield Table(("reader", f"gain in F1 on {result.held_out} tasks"), rows)
