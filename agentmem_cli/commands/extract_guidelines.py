"""agentmem extract-guidelines"""

from pathlib import Path
from typing import TYPE_CHECKING

from agentmem.guidelines import ExtractGuidelines
from agentmem_cli.building import run_build
from agentmem_cli.console import emit, emit_json
from agentmem_cli.guideline_options import waiting
from agentmem_cli.options import Output, with_groups

if TYPE_CHECKING:
    from agentmem_compilers.guidelines.build import ExtractResult

EXAMPLE = (
    "agentmem extract-guidelines logs/ --out rules --no-model\n"
    "agentmem extract-guidelines logs/ --out rules --model qwen3 --base-url http://localhost:8000/v1 --max-calls 200"
)
USUAL = ("--out", "--no-model", "--outcomes", "--model", "--base-url", "--dry-run")


@with_groups
def command(*, build: ExtractGuidelines, output: Output) -> None:
    """Learn guidelines from the logs that an agent already writes."""

    def show(result: "ExtractResult") -> None:
        if output.json:
            emit_json(result.record())
        else:
            emit(_summary(result, build.target, build.dry_run))

    run_build(build, output, show)


def _summary(result: "ExtractResult", out: Path, is_dry: bool) -> str:
    read = (
        f"{result.episodes:,} episodes ({result.new_episodes:,} new; {result.successes:,} passed, "
        f"{result.failures:,} failed), {result.tool_calls:,} tool calls"
    )
    if is_dry:
        return f"{read}; would make {result.estimated_calls:,} model calls, of {result.estimated_tokens:,} tokens"
    total = f"{result.guidelines + result.held:,} guidelines ({result.added:,} new)"
    return f"{out}: {total}, {read}, {result.model_calls:,} model calls{waiting(result.held)}"
