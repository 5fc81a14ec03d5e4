"""agentmem train-romem"""

from agentmem.romem import TrainedOperators, TrainRomem
from agentmem_cli.building import run_build
from agentmem_cli.console import emit, emit_json, emit_table
from agentmem_cli.options import Output, with_groups

EXAMPLE = "agentmem train-romem tasks.jsonl --pool pool.yaml --out operators.safetensors --max-minutes 120"
USUAL = ("--out", "--pool", "--rounds", "--max-minutes", "--dry-run", "--model")
_ESTIMATE = ("tasks", "estimated_calls")


@with_groups
def command(*, build: TrainRomem, output: Output) -> None:
    """Train the operators that carry notes from any model to any other."""
    run_build(build, output, lambda result: (_show_estimate if build.dry_run else _show_gains)(result, output))


def _show_estimate(result: TrainedOperators, output: Output) -> None:
    if output.json:
        emit_json({name: getattr(result, name) for name in (*_ESTIMATE, "skipped")})
    else:
        emit(f"{result.tasks:,} tasks: up to about {result.estimated_calls:,} calls")


def _show_gains(result: TrainedOperators, output: Output) -> None:
    if output.json:
        emit_json({name: value for name, value in vars(result).items() if name not in _ESTIMATE})
        return
    emit(f"{result.path}: {result.status}, with round {result.best_round} of {len(result.rounds)}")
    rows = [(reader, f"{gain:+.3f}") for reader, gain in result.gain.items()]
    emit_table(("reader", f"gain in F1 on {result.held_out} tasks"), rows)
