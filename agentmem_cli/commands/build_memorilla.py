"""agentmem build-memorilla"""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument

from agentmem_cli.console import Reporter, emit, emit_json, emit_table
from agentmem_cli.make import make_target
from agentmem_cli.options import Build, Common, flag, with_groups
from agentmem_cli.staleness import answer_check
from agentmem_compilers.progress import Note
from agentmem_stores.errors import InputError
from agentmem_stores.staleness import StaleError

if TYPE_CHECKING:
    from agentmem_compilers.memorilla.build import ModuleResult

EXAMPLE = (
    "agentmem build-memorilla docs --out module.safetensors --qa questions.jsonl\n"
    "agentmem build-memorilla --env games --out player.safetensors\n"
    "agentmem build-memorilla docs --out module.safetensors --from memorilla/Memorilla-Qwen3-8B/stage3"
    " --model Qwen/Qwen3-8B"
)


@with_groups
def command(
    *,
    store: Annotated[Path | None, Argument(help="A document store.")] = None,
    out: Annotated[Path, flag("--out", "The module's file.")],
    qa: Annotated[Path | None, flag("--qa", "Question records with answers. Default: made from the documents.")] = None,
    start: Annotated[
        str | None, flag("--from", "An earlier module, or a published checkpoint: a folder or hub id.", "CHECKPOINT")
    ] = None,
    min_gain: Annotated[float | None, flag("--min-gain", "Exit 3 unless right documents beat wrong by this.")] = None,
    soft_tokens: Annotated[int | None, flag("--soft-tokens", "Tokens that the module writes. Default: 16.")] = None,
    variant: Annotated[str | None, flag("--variant", "slots (default), self-attention or retrieval-init.")] = None,
    cosine_weight: Annotated[float | None, flag("--cosine-weight", "Of the prior. Default: 30; the paper: 0.")] = None,
    shortlist: Annotated[int | None, flag("--shortlist", "Passages read a question; 0 is all. Default: 32.")] = None,
    warm_steps: Annotated[int | None, flag("--warm-steps", "Steps without the model. Default: by device.")] = None,
    steps: Annotated[int | None, flag("--steps", "Steps through the model. Default: by device.")] = None,
    batch_size: Annotated[int | None, flag("--batch-size", "Questions a step; lower it if memory runs out.")] = None,
    learning_rate: Annotated[float | None, flag("--learning-rate", "Peak rate of --steps.")] = None,
    held_out: Annotated[int | None, flag("--held-out", "Most questions kept for the control and the chooser.")] = None,
    written_questions: Annotated[int | None, flag("--written-questions", "Without --qa, how many to write.")] = None,
    answer_tokens: Annotated[int | None, flag("--answer-tokens", "Longest answer to train and measure on.")] = None,
    train_on_scoped: Annotated[
        bool, flag("--train-on-scoped", "Train on every scope; any can then learn of all.")
    ] = False,
    env: Annotated[Path | None, flag("--env", "Train by reward: a folder of TextWorld games, or a .py file.")] = None,
    group: Annotated[int | None, flag("--group", "With --env, games of each task a step. Default: 8.")] = None,
    turns: Annotated[int | None, flag("--turns", "With --env, most turns a game. Default: 8.")] = None,
    build: Build,
    common: Common,
) -> None:
    """Train or import a module that reads documents as soft tokens."""
    from agentmem_compilers.memorilla.build import GainError, build_module
    from agentmem_compilers.memorilla.reward.build import build_by_reward
    from agentmem_compilers.memorilla.reward.settings import RewardRecipe, RewardSettings
    from agentmem_compilers.memorilla.settings import ModuleSettings

    either: dict[str, Any] = {"steps": steps, "batch_size": batch_size, "held_out": held_out, "seed": common.seed}
    either |= {"soft_tokens": soft_tokens, "learning_rate": learning_rate}
    of_games: dict[str, Any] = {"group": group, "turns": turns}
    of_documents: dict[str, Any] = {"qa": qa, "start": start, "variant": variant, "cosine_weight": cosine_weight}
    of_documents |= {"shortlist": shortlist, "warm_steps": warm_steps, "written_questions": written_questions}
    of_documents |= {"answer_tokens": answer_tokens}
    if (store is None) == (env is None):
        raise InputError("give either a STORE or --env")
    if unused := next(iter(_given(of_documents if env else of_games)), None):
        name = "from" if unused == "start" else unused.replace("_", "-")
        raise InputError(f"--{name} {'does not go with' if env else 'needs'} --env")
    with Reporter(common.quiet) as reporter, make_target(build, out, common.config) as read:
        shared: dict[str, Any] = {"out": out, "min_gain": min_gain, "models": common.models()}
        shared["force"] = build.force and not build.check
        try:
            if env:
                recipe = RewardRecipe(**_given(either | of_games))
                result = build_by_reward(RewardSettings(env=env, recipe=recipe, **shared), reporter, check=build.check)
            else:
                shared |= {"store": store, "encoding": common.encoding, "skip_bad": common.skip_bad}
                shared["train_on_scoped"] = train_on_scoped
                result = build_module(ModuleSettings(**shared, **either, **of_documents), reporter, check=build.check)
        except StaleError as error:
            answer_check(out, error, {}, common, reporter)
            raise
        except GainError as error:
            _show(error.result, common, reporter, build.check)
            raise
        read += result.read
        _show(result, common, reporter, build.check)


def _given(flags: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in flags.items() if value is not None}


def _show(result: "ModuleResult", common: Common, reporter: Reporter, is_check: bool) -> None:
    report = result.report
    if report.get("ignores_documents"):
        soft, wrong = (report["control"][name]["score"] for name in ("soft", "wrong"))
        scores = f"{soft:.2f} with the right ones and {wrong:.2f} with wrong ones, on {report['held_out']} question(s)"
        reporter(Note(f"the module ignores its documents, as far as can be told: {scores}; avoid --mode soft", True))
    if not report.get("has_chooser", True):
        reporter(Note("too few held-out questions to fit a chooser, so hybrid gives soft tokens and passages together"))
    fields = {name: value for name, value in vars(result).items() if name not in ("report", "read")} | dict(report)
    if is_check:
        answer_check(result.path, None, fields, common, reporter)
        return
    if common.json:
        emit_json(fields)
        return
    emit(f"{result.path}: {result.status}, {result.parameters:,} parameters, {result.bytes:,} bytes\n")
    rows = [
        (name, f"{own['score']:.2f}", "{:.2f}-{:.2f}".format(*own["interval"]))
        for name, own in report["control"].items()
    ]
    emit_table((f"held out ({report['held_out']})", "score", "95% interval"), rows)
