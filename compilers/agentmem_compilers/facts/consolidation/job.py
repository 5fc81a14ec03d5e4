"""`consolidate`: planning it, running it, and what it prints."""

from collections.abc import Iterable
from typing import TYPE_CHECKING

from agentmem_compilers.facts.consolidation.options import ConsolidateOptions
from agentmem_compilers.jobs.build import Build, BuildContext

if TYPE_CHECKING:
    from agentmem_compilers.facts.consolidation.build import ConsolidatePlan, ConsolidateResult


class Consolidate(ConsolidateOptions, Build["ConsolidatePlan", "ConsolidateResult"]):
    """Train a store's facts into a LoRA adapter, and take those that it learns out of the searchable layer.

    Returns:
        The `status`, the `adapter` and its `version`, and how many facts were `trained`, `evicted` and `restored`.

    Example:
        trained = agentmem.consolidate("fact-store")
        print(trained.evicted, "facts now need no prompt")
    """

    example = "agentmem consolidate facts --general prompts.txt"
    usual_flags = ("--general", "--max-harm", "--check")

    def plan(self, context: BuildContext) -> "ConsolidatePlan":
        from agentmem_compilers.facts.consolidation.build import plan_consolidation

        return plan_consolidation(self, context)

    def run(self, plan: "ConsolidatePlan", context: BuildContext) -> "ConsolidateResult":
        return plan.run(context.progress)

    def summary(self, result: "ConsolidateResult") -> Iterable[str]:
        yield (
            f"{self.store}: version {result.version}: {result.trained:,} trained, {result.evicted:,} evicted, "
            f"{result.restored:,} restored; {result.stored:,} stored, of {result.ledger:,} in the ledger"
        )
