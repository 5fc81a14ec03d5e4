"""agentmem compile-skill"""

from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument

from agentmem_cli.console import Reporter, emit_json, emit_table
from agentmem_cli.make import make_target
from agentmem_cli.options import Build, Common, Teaming, flag, with_groups
from agentmem_cli.staleness import answer_check
from agentmem_compilers.progress import Note
from agentmem_compilers.skill.settings import CompileSettings
from agentmem_stores.skill_file import MAX_BYTES

if TYPE_CHECKING:
    from agentmem_compilers.skill.build import BuildResult, SkillResult
    from agentmem_compilers.skill.plan import Plan

EXAMPLE = (
    "agentmem compile-skill skills/ --out lib --min-fidelity 0.6\n"
    "agentmem compile-skill --system-file prompt.txt --tools tools.json --examples logs/ --out lib"
)
_MOST_LISTED = 12


@with_groups
def command(
    *,
    sources: Annotated[
        list[Path] | None,
        Argument(metavar="[SOURCE]...", help="Skill folders, .md or .txt files, folders of either, or -."),
    ] = None,
    out: Annotated[Path, flag("--out", "The skill library to create or add to.")],
    system_file: Annotated[Path | None, flag("--system-file", "A plain system prompt to compile.")] = None,
    tools: Annotated[Path | None, flag("--tools", "The agent's tools: OpenAI, Anthropic, MCP or Pydantic.")] = None,
    examples: Annotated[
        list[Path] | None, flag("--examples", "Conversations or logs to learn from.", "PATH...")
    ] = None,
    outcomes: Annotated[Path | None, flag("--outcomes", "Which of the examples failed, if they do not say.")] = None,
    teacher: Annotated[str | None, flag("--teacher", "Writes the examples; at --base-url if given.", "MODEL")] = None,
    max_bytes: Annotated[int, flag("--max-bytes", "With more room, it tries more slots and a LoRA.")] = MAX_BYTES,
    pin: Annotated[list[str] | None, flag("--pin", "A heading or phrase that stays text; repeatable.", "TEXT")] = None,
    signatures: Annotated[bool, flag("--signatures", "Keep the names of tools and arguments as text.")] = False,
    rounds: Annotated[int | None, flag("--rounds", "Above 1, an agent also trains on its own mistakes.")] = None,
    dry_run: Annotated[bool, flag("--dry-run", "Check the inputs, and estimate time and memory.")] = False,
    prompts: Annotated[Path | None, flag("--prompts", "Question records to train on.")] = None,
    train_reader: Annotated[bool, flag("--train-reader", "Train the reader with all the library's skills.")] = False,
    prune: Annotated[bool, flag("--prune", "Drop skills whose source is gone.")] = False,
    min_fidelity: Annotated[float | None, flag("--min-fidelity", "Exit 3 and write nothing below this.")] = None,
    keys: Annotated[str | None, flag("--keys", "Pick skills with the encoder (default) or the model.")] = None,
    steps: Annotated[int | None, flag("--steps", "Training steps. Default: by device.")] = None,
    batch_size: Annotated[int | None, flag("--batch-size", "Prompts a step; lower it if memory runs out.")] = None,
    max_prompts: Annotated[int | None, flag("--max-prompts", "Prompts to use or write for each skill.")] = None,
    held_out_prompts: Annotated[
        int | None, flag("--held-out-prompts", "Of those, to measure on. Default: 15 %.")
    ] = None,
    reply_tokens: Annotated[int | None, flag("--reply-tokens", "Longest reply to train on.")] = None,
    learning_rate: Annotated[float | None, flag("--learning-rate", "Peak rate for the memory.")] = None,
    form: Annotated[str, flag("--form", "auto: what fails stays text. Or compiled, hybrid or lora.")] = "auto",
    team_steps: Annotated[int | None, flag("--team-steps", "Steps through the team. Default: half of --steps.")] = None,
    teaming: Teaming,
    build: Build,
    common: Common,
) -> None:
    """Compile skills, or an agent's prompt and tools, into 9,600 bytes each."""
    from agentmem_compilers.skill.build import FidelityError, run_plan
    from agentmem_compilers.skill.plan import plan_build

    # With a teacher, --base-url is the teacher's server.
    models = (replace(common, base_url=None) if teacher else common).models()
    target = replace(build, check=True) if dry_run else build  # a dry run touches no stamp
    with Reporter(common.quiet) as reporter, make_target(target, out, common.config) as read:
        team = teaming.settings(common)
        if team and team.kind == "text":  # from a config file that all commands share
            reporter(Note("a text team's roles are single agents, so the skill is compiled as for one"))
            team = None
        settings = CompileSettings(
            sources=sources or (),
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
            models=models,
            form=form,
            team=team,
            team_steps=team_steps,
            system_file=system_file,
            tools=tools,
            examples=examples or (),
            outcomes=outcomes,
            teacher=teacher,
            teacher_url=common.base_url if teacher else None,
            pin=pin or (),
            max_bytes=max_bytes,
            rounds=rounds,
            signatures=signatures,
            held_out_prompts=held_out_prompts,
        )
        plan = plan_build(settings, reporter)
        read += [*plan.read, *teaming.files]
        if build.check:
            _check(plan, common, reporter)
            return
        if dry_run:
            _estimate(plan, common, reporter)
            return
        try:
            _show(run_plan(plan, reporter), common, reporter)
        except FidelityError as error:
            _show(error.result, common, reporter)
            raise


def _check(plan: "Plan", common: Common, reporter: Reporter) -> None:
    from agentmem_compilers.skill.build import current_result, require_fidelity

    result, stale = current_result(plan), sorted([job.name for job in plan.stale] + plan.pruned)
    reason = stale and (plan.conflict or ", ".join(stale))
    answer_check(plan.settings.out, reason, _as_json(result) | {"stale": stale}, common, reporter)
    require_fidelity(result, plan.settings.min_fidelity)


def _estimate(plan: "Plan", common: Common, reporter: Reporter) -> None:
    from agentmem_compilers.skill.estimate import estimate_build

    estimates = estimate_build(plan, reporter)
    if common.json:
        totals = {
            "seconds": sum(e.seconds for e in estimates),
            "memory_bytes": max((e.memory_bytes for e in estimates), default=0),
        }
        emit_json({"dry_run": True, "skills": [vars(e) for e in estimates], **totals, "skipped": plan.skipped})
    elif estimates:
        rows = [
            (e.name, f"{e.prompts:,}", ", ".join(e.sizes), f"{e.seconds / 60:.1f}", f"{e.memory_bytes / 1e9:.1f}")
            for e in estimates
        ]
        emit_table(("skill", "prompts", "sizes to try", "minutes", "memory, GB"), rows)
    else:
        reporter(Note(f"{plan.settings.out} is up to date, so a build would do nothing"))


def _show(result: "BuildResult", common: Common, reporter: Reporter) -> None:
    for skill in result.skills:
        if skill.report.get("ignored_as_text"):
            advice = "so there is little to compile; reword it, add examples, or use a larger --model"
            reporter(Note(f"{skill.name}: the model mostly ignores this skill even as text, {advice}", warning=True))
        if lost := skill.report.get("lost_values"):
            reporter(Note(f"{skill.name}: exact values that did not survive: {', '.join(lost)}", warning=True))
        if skill.status != "unchanged":
            for line in _summary(skill):
                reporter(Note(f"{skill.name}: {line}"))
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


def _summary(skill: "SkillResult") -> list[str]:
    """What stays text, and an agent's calls beside its text's."""
    report = skill.report
    kept = [section for section in report.get("sections", ()) if section["kept"] != "compiled"]
    lines = [f"stays text ({section['kept']}): {section['place']}: {section['why']}" for section in kept[:_MOST_LISTED]]
    lines += [f"and {len(kept) - _MOST_LISTED} more section(s); --json lists them"] * (len(kept) > _MOST_LISTED)
    for title, key in ((report.get("size"), "held_out"), ("as text", "held_out_as_text")):
        if (figures := report.get(key)) and figures["call_turns"]:
            calls = f"{figures['right_tool']:.0%} right tool and {figures['exact_call']:.0%} exact"
            others = (
                f"; no call on {figures['no_call']:.0%} of {figures['other_turns']} other turns"
                if figures["other_turns"]
                else ""
            )
            lines.append(f"{title}: {calls} on {figures['call_turns']} held-out calls{others}")
    return lines


def _saved(skill: "SkillResult") -> str:
    whole = skill.report.get("text_tokens")
    return f"{skill.report.get('tokens_saved', whole):,} of {whole:,}" if whole else "-"


def _as_json(result: "BuildResult") -> dict[str, object]:
    skills = [{**skill.report, **{k: v for k, v in vars(skill).items() if k != "report"}} for skill in result.skills]
    return {"skills": skills, "pruned": result.pruned, "skipped": result.skipped}
