"""agentmem extract-guidelines"""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument

from agentmem_cli.console import Reporter, emit, emit_json
from agentmem_cli.guideline_options import Calling, Hold, Redact
from agentmem_cli.make import make_target, own_files
from agentmem_cli.options import Build, Common, flag, with_groups
from agentmem_cli.staleness import answer_check
from agentmem_compilers.guidelines.settings import ExtractSettings
from agentmem_compilers.progress import Note
from agentmem_stores.errors import PartialError

if TYPE_CHECKING:
    from agentmem_compilers.guidelines.result import ExtractResult

EXAMPLE = (
    "agentmem extract-guidelines logs/ --out rules --no-model\n"
    "agentmem extract-guidelines logs/ --out rules --model qwen3 --base-url http://localhost:8000/v1 --max-calls 200"
)


@with_groups
def command(
    *,
    logs: Annotated[list[Path], Argument(metavar="LOGS...", help="Log files, folders, - or other guideline stores.")],
    out: Annotated[Path, flag("--out", "The guideline store to create or add to.")],
    no_model: Annotated[bool, flag("--no-model", "Mine errors, corrections and trials with code alone.")] = False,
    mine: Annotated[bool, flag("--mine", "Mine them beside asking the model.")] = False,
    whole_episodes: Annotated[bool, flag("--whole-episodes", "Show the model all steps, not excerpts.")] = False,
    dry_run: Annotated[bool, flag("--dry-run", "Only read the logs, and estimate calls and tokens.")] = False,
    outcomes: Annotated[Path | None, flag("--outcomes", "A table of outcomes, or a SWE-bench report.")] = None,
    held_out: Annotated[Path | None, flag("--held-out", "Ids or texts of tasks never to learn from.")] = None,
    review: Annotated[Path | None, flag("--review", "The review file. Default: review.yaml in the store.")] = None,
    redact: Redact = None,
    hold: Hold = False,
    prune: Annotated[bool, flag("--prune", "Retract stored episodes that are not in these logs.")] = False,
    merge: Annotated[
        str | None, flag("--merge", "words, encoder or model. Default: encoder; with --no-model, words.")
    ] = None,
    per_episode: Annotated[int, flag("--per-episode", "Most guidelines that the model writes for an episode.")] = 3,
    min_guidelines: Annotated[int | None, flag("--min-guidelines", "Exit 3 if the store would have fewer.")] = None,
    min_yield: Annotated[float | None, flag("--min-yield", "Exit 3 if a smaller share of episodes gives one.")] = None,
    calling: Calling,
    build: Build,
    common: Common,
) -> None:
    """Learn guidelines from the logs that an agent already writes."""
    from agentmem_compilers.guidelines.build import extract_guidelines

    is_dry = dry_run or build.check
    with (
        Reporter(common.quiet) as reporter,
        make_target(Build(check=True) if is_dry else build, out, common.config) as read,
    ):
        settings = ExtractSettings(
            logs=logs,
            out=out,
            no_model=no_model,
            mine=mine,
            whole_episodes=whole_episodes,
            outcomes=outcomes,
            held_out=held_out,
            review=review,
            redact=redact or (),
            merge=merge,
            per_episode=per_episode,
            hold=hold,
            prune=prune,
            force=build.force and not build.check,
            min_guidelines=min_guidelines,
            min_yield=min_yield,
            encoding=common.encoding,
            skip_bad=common.skip_bad,
            calls=calling.settings(common),
            models=common.models(),
        )
        ours = own_files(build, common.config)
        result = extract_guidelines(settings, reporter, ours, dry_run=is_dry)
        read += result.read
        if not common.json:
            emit(_summary(result, out, is_dry))
        if build.check:
            work = f"{result.new_episodes} new episode(s), {result.estimated_calls} call(s) to make"
            answer_check(out, result.stale and work, result.record(), common, reporter)
        elif common.json:
            emit_json(result.record())
        if not is_dry and not result.added:
            is_empty = not result.guidelines and not result.held
            reporter(Note("nothing was learned from these logs" if is_empty else "no new guidelines", warning=is_empty))
        if unfinished := result.unfinished:
            counts = f"{len(unfinished):,} of {len(result.extractions):,} episode(s) are left for the next run"
            raise PartialError(f"{counts}; {unfinished[0].source}: {unfinished[0].problem}")


def _summary(result: "ExtractResult", out: Path, is_dry: bool) -> str:
    read = (
        f"{result.episodes:,} episodes ({result.new_episodes:,} new; {result.successes:,} passed, "
        f"{result.failures:,} failed), {result.tool_calls:,} tool calls"
    )
    if is_dry:
        return f"{read}; would make {result.estimated_calls:,} model calls, of {result.estimated_tokens:,} tokens"
    return f"{out}: {result.guidelines:,} guidelines ({result.added:,} new), {read}, {result.model_calls:,} model calls"
