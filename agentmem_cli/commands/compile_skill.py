"""agentmem compile-skill"""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument

from agentmem_cli.console import Reporter, emit_json, emit_table
from agentmem_cli.make import make_target
from agentmem_cli.options import Build, Common, Teaming, flag, with_groups
from agentmem_compilers.progress import Note
from agentmem_compilers.skill.settings import CompileSettings
from agentmem_stores.errors import GateError

if TYPE_CHECKING:
    from agentmem_compilers.skill.build import BuildResult, SkillResult
    from agentmem_compilers.skill.plan import Plan

EXAMPLE = "agentmem compile-skill skills/ --out lib --min-fidelity 0.6"


@with_groups
def command(
    *,
    sources: Annotated[
        list[Path], Argument(metavar="SOURCE...", help="Skill folders, .md or .txt files, folders of either, or -.")
    ],
    out: Annotated[Path, flag("--out", "The skill library to create or add to.")],
    prompts: Annotated[Path | None, flag("--prompts", "Question records to train on.")] = None,
    train_reader: Annotated[bool, flag("--train-reader", "Train the reader with all the library's skills.")] = False,
    prune: Annotated[bool, flag("--prune", "Drop skills whose source is gone.")] = False,
    min_fidelity: Annotated[float | None, flag("--min-fidelity", "Exit 3 and write nothing below this.")] = None,
    keys: Annotated[str | None, flag("--keys", "Pick skills with the encoder (default) or the model.")] = None,
    steps: Annotated[int | None, flag("--steps", "Training steps. Default: by device.")] = None,
    batch_size: Annotated[int | None, flag("--batch-size", "Prompts a step; lower it if memory runs out.")] = None,
    max_prompts: Annotated[int | None, flag("--max-prompts", "Prompts to use or write for each skill.")] = None,
    reply_tokens: Annotated[int | None, flag("--reply-tokens", "Longest reply to train on.")] = None,
    learning_rate: Annotated[float | None, flag("--learning-rate", "Peak rate for the memory.")] = None,
    form: Annotated[str, flag("--form", "compiled, hybrid (what fails stays text), or auto: hybrid if long.")] = "auto",
    team_steps: Annotated[int | None, flag("--team-steps", "Steps through the team. Default: a fifth more.")] = None,
    teaming: Teaming,
    build: Build,
    common: Common,
) -> None:
    """Compile skills into files of at most 9,600 bytes each."""
    from agentmem_compilers.skill.build import FidelityError, run_plan
    from agentmem_compilers.skill.plan import plan_build

    with Reporter(common.quiet) as reporter, make_target(build, out, common.config) as read:
        team = teaming.settings(common)
        if team and team.kind == "text":  # from a config file that all commands share
            reporter(Note("a text team's roles are single agents, so the skill is compiled as for one"))
            team = None
        settings = CompileSettings(
            sources=sources,
            out=out,
            prompts=prompts,
            train_reader=train_reader,
            prune=prune,
            force=build.force and not build.check,
            min_fidelity=min_fidelity,
            keys=keys,
            steps=steps,
            batch_size=batch_size,
            max_prompts=max_prompts,
            reply_tokens=reply_tokens,
            learning_rate=learning_rate,
            seed=common.seed,
            encoding=common.encoding,
            skip_bad=common.skip_bad,
            models=common.models(),
            form=form,
            team=team,
            team_steps=team_steps,
        )
        plan = plan_build(settings, reporter)
        read += [*plan.read, *teaming.files]
        if build.check:
            _check(plan, common, reporter)
            return
        try:
            _show(run_plan(plan, reporter), common, reporter)
        except FidelityError as error:
            _show(error.result, common, reporter)
            raise


def _check(plan: "Plan", common: Common, reporter: Reporter) -> None:
    from agentmem_compilers.skill.build import current_result, require_fidelity

    result, stale = current_result(plan), sorted([job.name for job in plan.stale] + plan.pruned)
    if common.json:
        emit_json(_as_json(result) | {"stale": stale})
    if stale:
        raise GateError(f"{plan.settings.out} is stale: {plan.conflict or ', '.join(stale)}")
    require_fidelity(result, plan.settings.min_fidelity)
    reporter(Note(f"{plan.settings.out} is up to date"))


def _show(result: "BuildResult", common: Common, reporter: Reporter) -> None:
    for skill in result.skills:
        if skill.report.get("ignored_as_text"):
            advice = "so there is little to compile; reword it, add examples, or use a larger --model"
            reporter(Note(f"{skill.name}: the model mostly ignores this skill even as text, {advice}", warning=True))
        if lost := skill.report.get("lost_values"):
            reporter(Note(f"{skill.name}: exact values that did not survive: {', '.join(lost)}", warning=True))
        if team := skill.report.get("team"):
            figures = f"{team['fidelity']:.2f}, from {team['fidelity_before']:.2f} before training in it"
            advice = "; compare it with one compiled without --team" * (team["fidelity"] < team["fidelity_before"])
            reporter(Note(f"{skill.name}: fidelity in the team is {figures}{advice}", warning=bool(advice)))
    for name in result.pruned:
        reporter(Note(f"{name}: pruned, because its source is gone"))
    if common.json:
        emit_json(_as_json(result))
    else:
        rows = [
            (s.name, s.status, f"{s.bytes:,}", f"{s.fidelity:.2f}", s.path, s.report.get("form", "compiled"), _saved(s))
            for s in result.skills
        ]
        emit_table(("skill", "status", "bytes", "fidelity", "path", "form", "tokens saved"), rows)


def _saved(skill: "SkillResult") -> str:
    whole = skill.report.get("text_tokens")
    return f"{skill.report.get('tokens_saved', whole):,} of {whole:,}" if whole else "-"


def _as_json(result: "BuildResult") -> dict[str, object]:
    skills = [{**skill.report, **{k: v for k, v in vars(skill).items() if k != "report"}} for skill in result.skills]
    return {"skills": skills, "pruned": result.pruned, "skipped": result.skipped}
