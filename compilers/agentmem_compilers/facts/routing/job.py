"""`route`: planning it, running it, and what it prints."""

from collections.abc import Iterable
from typing import TYPE_CHECKING

from agentmem_compilers.facts.routing.options import RouteOptions
from agentmem_compilers.jobs.build import Build, BuildContext

if TYPE_CHECKING:
    from agentmem_compilers.facts.routing.build import RoutePlan
    from agentmem_compilers.facts.routing.result import RouteResult


class Route(RouteOptions, Build["RoutePlan", "RouteResult"]):
    """Add files of facts and conversations to a store, keeping searchable only the facts that the model lacks.

    Returns:
        Counts, such as the `facts` given, those `added` and `superseded`, and those `stored` of all in the `ledger`.

    Example:
        routed = agentmem.route("facts/", out="fact-store")
        print(routed.stored, "of", routed.ledger, "facts are searchable")
    """

    example = "agentmem route facts.jsonl --out facts\nagentmem route chats.jsonl --out memories --scope ana"
    usual_flags = ("--out", "--scope", "--keep-all", "--model", "--retain")

    def plan(self, context: BuildContext) -> "RoutePlan":
        from agentmem_compilers.facts.routing.build import plan_route

        return plan_route(self, context)

    def run(self, plan: "RoutePlan", context: BuildContext) -> "RouteResult":
        return plan.run(context.progress)

    def summary(self, result: "RouteResult") -> Iterable[str]:
        return result.summary(self.target)

    def left_undone(self, result: "RouteResult") -> str | None:
        effect = f"every turn is stored, but no facts were written from {result.unread:,}"
        return result.problem and f"{effect}; run it again once this is mended: {result.problem}"
