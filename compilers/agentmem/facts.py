"""`agentmem.route` and `agentmem.consolidate`"""

from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from agentmem.building import Build
from agentmem_compilers.facts.settings import ConsolidateSettings, RouteSettings, RoutingOptions
from agentmem_compilers.jobs.build import BuildContext, Staleness
from agentmem_compilers.jobs.flags import Flag, PathLike, Paths, Texts, as_paths, as_texts, valid_scope
from agentmem_compilers.jobs.keywords import taking
from agentmem_compilers.jobs.options import MirrorOptions
from agentmem_compilers.progress import Note, Progress

if TYPE_CHECKING:
    from agentmem_compilers.facts.consolidate import ConsolidateResult
    from agentmem_compilers.facts.route_result import RouteResult

_PAIRS_SHOWN = 10


@dataclass(frozen=True, kw_only=True)
class Route(MirrorOptions, RoutingOptions, Build["RouteResult"]):
    sources: Annotated[
        Paths, Flag("Fact records, a sentence a line, conversations, folders or -.", "FACTS...", True)
    ] = field(kw_only=False)
    out: Annotated[PathLike, Flag("The fact store to create or add to.")]
    keep_all: Annotated[bool, Flag("Store every fact, and load no language model.")] = False
    scope: Annotated[str | None, Flag("Put these facts in a scope.", "NAME")] = None
    many: Annotated[Texts | None, Flag("A relation with several values at once; repeatable.", "RELATION")] = None
    keep_both: Annotated[bool, Flag("These facts supersede none, now or before.")] = False
    profile: Annotated[bool, Flag("Show these facts for every question.")] = False
    int8: Annotated[bool, Flag("Run the encoder in 8 bits on a CPU, which is quicker.")] = False

    @property
    def target(self) -> Path:
        return Path(self.out)

    def _staleness(self, context: BuildContext) -> Staleness:
        from agentmem_compilers.facts.route import unrouted

        waiting = unrouted(self._settings(), context.progress, context.not_sources)
        reason = waiting and f"{waiting:,} fact(s) or turn(s) are not routed yet, or have left their files"
        return Staleness(reason, {"stale": bool(waiting), "unrouted": waiting})

    def _build(self, context: BuildContext) -> "RouteResult":
        from agentmem_compilers.facts.route import route_facts

        result = route_facts(self._settings(), context.progress, context.not_sources)
        context.read.extend(result.read)
        report_routing(result, self.target, context.progress)
        return result

    def _left_undone(self, result: "RouteResult") -> str | None:
        effect = f"every turn is stored, but no facts were written from {result.unread:,}"
        return result.problem and f"{effect}; run it again once this is mended: {result.problem}"

    def _settings(self) -> RouteSettings:
        return RouteSettings(
            sources=as_paths(self.sources),
            out=self.target,
            scope=valid_scope(self.scope),
            keep_all=self.keep_all,
            many=as_texts(self.many),
            keep_both=self.keep_both,
            profile=self.profile,
            force=self.force,
            mirror=self.mirror,
            encoding=self.encoding,
            skip_bad=self.skip_bad,
            routing=self.routing(self.seed),
            models=replace(self.models, int8_encoder=self.int8),
        )


@dataclass(frozen=True, kw_only=True)
class Consolidate(Build["ConsolidateResult"]):
    store: Annotated[PathLike, Flag("A fact store.", is_argument=True)] = field(kw_only=False)
    general: Annotated[PathLike | None, Flag("Prompts that a round must not harm. Default: our own.")] = None
    max_harm: Annotated[float, Flag("Fail past this KL on them, in nats a token.")] = ConsolidateSettings.max_harm
    epochs: Annotated[int, Flag("Passes over the facts.")] = ConsolidateSettings.epochs
    min_steps: Annotated[int, Flag("A few facts get more passes, up to this.")] = ConsolidateSettings.min_steps
    learning_rate: Annotated[float, Flag("Peak rate.")] = ConsolidateSettings.learning_rate
    rank: Annotated[int, Flag("Of a new adapter; later rounds keep it.")] = ConsolidateSettings.rank
    batch_size: Annotated[int, Flag("Examples a step; lower it if memory runs out.")] = ConsolidateSettings.batch_size

    @property
    def target(self) -> Path:
        return Path(self.store)

    def _staleness(self, context: BuildContext) -> Staleness:
        from agentmem_compilers.facts.consolidate import is_due

        store = self._settings(context.progress).store
        reason = is_due(store) and "it has facts to train in"
        return Staleness(reason, {"stale": bool(reason)})

    def _build(self, context: BuildContext) -> "ConsolidateResult":
        from agentmem_compilers.facts.consolidate import consolidate as train_round
        from agentmem_stores.collection.database import DATABASE

        result = train_round(self._settings(context.progress), context.progress)
        context.read.extend([self.target / DATABASE, *as_paths(self.general)])
        if count := result.unprobed:
            context.progress(Note(f"{count:,} fact(s) cannot be probed, so they stay searchable and untrained"))
        return result

    def _settings(self, progress: Progress) -> ConsolidateSettings:
        from agentmem_stores.sources.questions import QUESTION

        prompts = self.read(self.general, QUESTION, progress).items if self.general else []
        return ConsolidateSettings(
            store=self.target,
            general=[prompt.text for prompt in prompts],
            max_harm=self.max_harm,
            epochs=self.epochs,
            min_steps=self.min_steps,
            learning_rate=self.learning_rate,
            rank=self.rank,
            batch_size=self.batch_size,
            force=self.force,
            seed=self.seed,
            models=self.models,
        )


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


def report_routing(result: "RouteResult", store: Path, progress: Progress) -> None:
    for earlier, later in result.unsure[:_PAIRS_SHOWN]:
        progress(Note(f"kept both {earlier} and {later}, though the later may replace the earlier"))
    if len(result.unsure) > _PAIRS_SHOWN:
        progress(
            Note(f"and {len(result.unsure) - _PAIRS_SHOWN:,} more such pairs; `agentmem inspect {store}` lists all")
        )
    replaced = result.replaced if result.added else []
    for pair in replaced[:_PAIRS_SHOWN]:
        progress(Note(f"{pair['new']!r} replaced {pair['old']!r}"))
    if more := replaced[_PAIRS_SHOWN:]:
        progress(Note(f"and {len(more):,} more were replaced; --json lists all"))
    if replaced:
        progress(Note("where both hold, route the newer fact again with --keep-both"))
    if result.ended:
        progress(Note(f"ended {result.ended:,} fact(s) that have left their files; `history` still shows them"))
    if result.forgotten:
        progress(Note(f"left out {result.forgotten:,} fact(s) or turn(s) that were forgotten"))
    if result.left_out:
        progress(Note(f"left out {result.left_out:,} system turn(s), tool call(s), result(s) or part(s) with no text"))
    for reason, count in result.dropped.items():
        progress(Note(f"dropped {count:,} of the model's fact(s): {reason}"))
    if result.audit_mistakes:
        progress(
            Note(f"audits kept {result.audit_mistakes} of {result.audited} facts that the router would have dropped")
        )
