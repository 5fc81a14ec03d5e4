"""agentmem route"""

from dataclasses import replace
from pathlib import Path
from typing import Annotated

from typer import Argument

from agentmem_cli.console import Reporter
from agentmem_cli.fact_options import RoutingFlags, show_routed
from agentmem_cli.make import make_target, own_files
from agentmem_cli.options import Build, Common, flag, valid_text, with_groups
from agentmem_cli.staleness import answer_check
from agentmem_compilers.lifecycle.settings import RouteSettings
from agentmem_stores.errors import PartialError

EXAMPLE = (
    "agentmem route facts.jsonl --out facts --small HuggingFaceTB/SmolLM2-135M-Instruct\n"
    "agentmem route chats.jsonl --out memories --scope ana"
)


@with_groups
def command(
    *,
    sources: Annotated[
        list[Path], Argument(metavar="FACTS...", help="Fact records, a sentence a line, conversations, folders or -.")
    ],
    out: Annotated[Path, flag("--out", "The fact store to create or add to.")],
    keep_all: Annotated[bool, flag("--keep-all", "Store every fact, and load no language model.")] = False,
    scope: Annotated[str | None, flag("--scope", "Put these facts in a scope.", "NAME")] = None,
    many: Annotated[
        list[str] | None, flag("--many", "A relation with several values at once; repeatable.", "RELATION")
    ] = None,
    keep_both: Annotated[bool, flag("--keep-both", "These facts supersede none, now or before.")] = False,
    profile: Annotated[bool, flag("--profile", "Show these facts for every question.")] = False,
    int8: Annotated[bool, flag("--int8", "Run the encoder in 8 bits on a CPU, which is quicker.")] = False,
    routing: RoutingFlags,
    build: Build,
    common: Common,
) -> None:
    """Add facts and conversations to a store, keeping searchable only the facts that --model lacks."""
    from agentmem_compilers.lifecycle.route import route_facts, unrouted

    with Reporter(common.quiet) as reporter, make_target(build, out, common.config) as read:
        settings = RouteSettings(
            sources=sources,
            out=out,
            scope=scope and valid_text(scope, "--scope"),
            keep_all=keep_all,
            many=many or (),
            keep_both=keep_both,
            profile=profile,
            force=build.force,
            encoding=common.encoding,
            skip_bad=common.skip_bad,
            routing=routing.settings(common),
            models=replace(common.models(), int8_encoder=int8),
        )
        ours = own_files(build, common.config)
        if not build.check:
            result = route_facts(settings, reporter, ours)
            read += result.read
            show_routed(result, out, common, reporter)
            if result.problem:
                effect = f"every turn is stored, but no facts were written from {result.unread:,}"
                raise PartialError(f"{effect}; run it again once this is mended: {result.problem}")
            return
        waiting = unrouted(settings, reporter, ours)
        reason = waiting and f"{waiting:,} fact(s) or turn(s) are not routed yet"
        answer_check(out, reason, {"stale": bool(waiting), "unrouted": waiting}, common, reporter)
