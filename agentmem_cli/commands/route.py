"""agentmem route"""

from pathlib import Path
from typing import Annotated

from typer import Argument

from agentmem_cli.console import Reporter
from agentmem_cli.fact_options import RoutingFlags, show_routed
from agentmem_cli.make import make_target, own_files
from agentmem_cli.options import Build, Common, flag, valid_text, with_groups
from agentmem_cli.staleness import answer_check
from agentmem_compilers.lifecycle.settings import RouteSettings

EXAMPLE = "agentmem route facts.jsonl --out facts --small HuggingFaceTB/SmolLM2-135M-Instruct"


@with_groups
def command(
    *,
    sources: Annotated[
        list[Path], Argument(metavar="FACTS...", help="Fact records, one sentence a line, folders or -.")
    ],
    out: Annotated[Path, flag("--out", "The fact store to create or add to.")],
    keep_all: Annotated[bool, flag("--keep-all", "Store every fact, and load no language model.")] = False,
    scope: Annotated[str | None, flag("--scope", "Put these facts in a scope.", "NAME")] = None,
    many: Annotated[
        list[str] | None, flag("--many", "A relation with several values at once; repeatable.", "RELATION")
    ] = None,
    routing: RoutingFlags,
    build: Build,
    common: Common,
) -> None:
    """Add facts to a store, keeping searchable only those that --model lacks."""
    from agentmem_compilers.lifecycle.route import route_facts, unrouted

    with Reporter(common.quiet) as reporter, make_target(build, out, common.config) as read:
        settings = RouteSettings(
            sources=sources,
            out=out,
            scope=scope and valid_text(scope, "--scope"),
            keep_all=keep_all,
            many=many or (),
            force=build.force,
            encoding=common.encoding,
            skip_bad=common.skip_bad,
            routing=routing.settings(common),
            models=common.models(),
        )
        ours = own_files(build, common.config)
        if not build.check:
            result = route_facts(settings, reporter, ours)
            read += result.read
            show_routed(result, out, common, reporter)
            return
        waiting = unrouted(settings, reporter, ours)
        reason = waiting and f"{waiting:,} fact(s) are not routed yet"
        answer_check(out, reason, {"stale": bool(waiting), "unrouted": waiting}, common, reporter)
