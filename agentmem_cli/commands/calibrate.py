"""agentmem calibrate"""

from typing import TYPE_CHECKING

from agentmem_cli.console import Reporter, emit_json, emit_table
from agentmem_cli.options import Output
from agentmem_compilers.guidelines.options import Calibrate

if TYPE_CHECKING:
    from agentmem_compilers.guidelines.attempting.calibrate import Ablation

EXAMPLE = "agentmem calibrate rules --input held-out.jsonl --model HuggingFaceTB/SmolLM2-360M-Instruct --budget 300"
USUAL = ("--input", "--generator", "--drop", "--budget", "--model")


def command(*, job: Calibrate, output: Output) -> None:
    """A delivery flag that you give holds for every setting tried."""
    from agentmem_compilers.guidelines.attempting.calibrate import calibrate

    with Reporter(output.quiet) as reporter:
        calibration = calibrate(job, reporter)
    trials, best = [trial.record() for trial in calibration.trials], calibration.best.record()
    if output.json:
        tested = {"guidelines": [ablation.record() for ablation in calibration.ablations]} if job.drop else {}
        emit_json({"model": calibration.model, "tasks": calibration.tasks, "best": best, "trials": trials} | tested)
        return
    rows = [
        (
            ", ".join(f"{name} {value}" for name, value in trial["settings"].items()),
            f"{trial['score']:.2f}",
            "{:.2f}-{:.2f}".format(*trial["interval"]),
            f"{trial['tokens']:.0f}",
            f"saved for {calibration.model}" if trial == best else "",
        )
        for trial in trials
    ]
    emit_table(("settings", "score", "95% interval", "tokens", ""), rows)
    if calibration.ablations:
        emit_table(("guideline", "tasks", "fixed", "broken", "", "text"), [*map(_row, calibration.ablations)])


def _row(ablation: "Ablation") -> tuple[str, ...]:
    verdict = "held back" if ablation.is_dropped else "kept" if ablation.tasks else "untested"
    counts = map(str, (ablation.tasks, ablation.fixed, ablation.broken))
    return (ablation.guideline.id, *counts, verdict, ablation.guideline.line)
