"""`agentmem.route` and `agentmem.consolidate`"""

from typing import TYPE_CHECKING

from agentmem_compilers.facts.consolidation.job import Consolidate
from agentmem_compilers.facts.routing.job import Route
from agentmem_compilers.jobs.keywords import taking

if TYPE_CHECKING:
    from agentmem_compilers.facts.consolidation.build import ConsolidateResult
    from agentmem_compilers.facts.routing.result import RouteResult


@taking(Route)
def route(build: Route) -> "RouteResult":
    """Add files of facts and conversations to a store, keeping searchable only the facts that the model lacks.

    Returns:
        Counts, such as the `facts` given, those `added` and `superseded`, and those `stored` of all in the `ledger`.

    Example:
        routed = agentmem.route("facts/", out="fact-store")
        print(routed.stored, "of", routed.ledger, "facts are searchable")
    """
    return build.make(build.reporter)


@taking(Consolidate)
def consolidate(build: Consolidate) -> "ConsolidateResult":
    """Train a store's facts into a LoRA adapter, and take those that it learns out of the searchable layer.

    Returns:
        The `status`, the `adapter` and its `version`, and how many facts were `trained`, `evicted` and `restored`.

    Example:
        trained = agentmem.consolidate("fact-store")
        print(trained.evicted, "facts now need no prompt")
    """
    return build.make(build.reporter)
