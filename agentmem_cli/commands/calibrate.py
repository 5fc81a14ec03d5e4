"""agentmem calibrate"""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument

from agentmem_cli.console import Reporter, emit_json, emit_table
from agentmem_cli.guideline_options import GeneratorOptions
from agentmem_cli.options import Common, flag, with_groups
from agentmem_compilers.guidelines.settings import DeliveryOptions
from agentmem_stores.sources.questions import QUESTION

if TYPE_CHECKING:
    from agentmem_compilers.guidelines.attempting.calibrate import Ablation

EXAMPLE = "agentmem calibrate rules --input held-out.jsonl --model HuggingFaceTB/SmolLM2-360M-Instruct --budget 300"
USUAL = ("--input", "--generator", "--drop", "--budget", "--model")


@with_groups
def command(
    *,
    store: Annotated[Path, Argument(help="A guideline store.")],
    input: Annotated[Path, flag("--input", "Question records that the store has not learned from.")],
    drop: Annotated[bool, flag("--drop", "Also test each guideline, and hold back those that do not help.")] = False,
    generating: GeneratorOptions,
    delivering: DeliveryOptions,
    common: Common,
) -> None:
    """Try delivery settings on held-out tasks, and save the best for the model.

    A delivery flag that you give holds for every setting tried.
    """
    from agentmem_compilers.guidelines.attempting.calibrate import CalibrateSettings, calibrate

    settings = CalibrateSettings(
        store=store,
        fixed=delivering.delivery(),
        generator=generating.settings(common.seed),
        models=common.models,
        drop=drop,
    )
    with Reporter(common.quiet) as reporter:
        tasks = common.read(input, QUESTION, reporter).items
        calibration = calibrate(tasks, settings, reporter)
    trials, best = [trial.record() for trial in calibration.trials], calibration.best.record()
    if common.json:
        tested = {"guidelines": [ablation.record() for ablation in calibration.ablations]} if drop else {}
        emit_json({"model": calibration.model, "tasks": len(tasks), "best": best, "trials": trials} | tested)
        return
    rows = [
        (
            ", ".join(f"{name} {value}" for name, value in trial["settings"].items()),
            f"{trial['score']:.2f}",
            "{:.2f}-{:.2f}".format(*trial["interval"]),
            f"{trial['tokens']:.0f}",
            f"saved for {calibration.model}" * (trial == best),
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
