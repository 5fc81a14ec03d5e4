"""agentmem merge"""

from pathlib import Path
from typing import Annotated

from typer import Argument

from agentmem_cli.building import answer_check
from agentmem_cli.console import Reporter, emit, emit_json
from agentmem_cli.options import Common, flag, with_groups
from agentmem_compilers.jobs.build import Staleness
from agentmem_compilers.jobs.make import MakeOptions, make_target
from agentmem_compilers.jobs.options import MirrorOptions
from agentmem_compilers.models.hub import find_artifact

EXAMPLE = "agentmem merge shard-1 shard-2 shard-3 --out docs"


@with_groups
def command(
    *,
    stores: Annotated[list[Path], Argument(metavar="STORE...", help="Document stores, or guideline stores.")],
    out: Annotated[Path, flag("--out", "The store to create or add to.")],
    prune: Annotated[bool, flag("--prune", "Erase from it what none of these has.")] = False,
    restore: Annotated[bool, flag("--restore", "Add documents again that were forgotten.")] = False,
    mirroring: MirrorOptions,
    build: MakeOptions,
    common: Common,
) -> None:
    """Join stores that separate jobs built, in any order, with no model."""
    from agentmem_compilers.workflows.merge import merge_stores

    with Reporter(common.quiet) as reporter, make_target(build, out, common.config) as read:
        inputs = [find_artifact(store, reporter) for store in stores]
        result = merge_stores(
            inputs,
            out,
            reporter,
            prune=prune,
            force=build.force,
            dry_run=build.check,
            restore=restore,
            mirror=mirroring.mirror,
        )
        read += result.read
        counts = ", ".join(f"{count:,} {name}" for name, count in result.counts.items())
        fields = {"kind": result.kind, **result.counts}
        if build.check:
            answer_check(out, Staleness(result.stale and counts, fields | {"stale": result.stale}), common, reporter)
        elif common.json:
            emit_json(fields)
        else:
            emit(f"{out}: {counts}")
