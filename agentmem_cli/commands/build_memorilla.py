"""agentmem build-memorilla"""

from typing import TYPE_CHECKING

from agentmem.memorilla import BuildMemorilla, record_of
from agentmem_cli.building import run_build
from agentmem_cli.console import emit, emit_json, emit_table
from agentmem_cli.options import Output, with_groups

if TYPE_CHECKING:
    from agentmem_compilers.memorilla.build import ModuleResult

EXAMPLE = (
    "agentmem build-memorilla docs --out module.safetensors --qa questions.jsonl\n"
    "agentmem build-memorilla --env games --out player.safetensors\n"
    "agentmem build-memorilla docs --out module.safetensors --from memorilla/Memorilla-Qwen3-8B/stage3"
    " --model Qwen/Qwen3-8B"
)
USUAL = ("--out", "--qa", "--from", "--min-gain", "--model")


@with_groups
def command(*, build: BuildMemorilla, output: Output) -> None:
    """Train or import a module that reads documents as soft tokens."""
    run_build(build, output, lambda result: emit_json(record_of(result)) if output.json else _show(result))


def _show(result: "ModuleResult") -> None:
    emit(f"{result.path}: {result.status}, {result.parameters:,} parameters, {result.bytes:,} bytes\n")
    rows = [
        (name, f"{figures['score']:.2f}", "{:.2f}-{:.2f}".format(*figures["interval"]))
        for name, figures in result.report["control"].items()
    ]
    emit_table((f"held out ({result.report['held_out']})", "score", "95% interval"), rows)
