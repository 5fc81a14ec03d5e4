"""`agentmem.compile_skill`"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from agentmem.building import Build
from agentmem_compilers.jobs.build import BuildContext, Staleness
from agentmem_compilers.jobs.flags import Flag, ModelName, PathLike, Paths, Texts, as_name, as_path, as_paths, as_texts
from agentmem_compilers.jobs.keywords import taking
from agentmem_compilers.jobs.options import MirrorOptions
from agentmem_compilers.progress import Note, Progress
from agentmem_compilers.skill.settings import CompileSettings
from agentmem_compilers.team.settings import TeamOptions
from agentmem_stores.skill_file import MAX_BYTES

if TYPE_CHECKING:
    from agentmem_compilers.skill.build import BuildResult, SkillResult
    from agentmem_compilers.skill.estimate import Estimate

_MOST_LISTED = 12


@dataclass(frozen=True)
class CompiledSkills:
    """Each of `skills` has a `name`, `path`, `bytes`, `fidelity`, `status` and `report`. A dry run has `estimates`."""

    skills: "list[SkillResult]"
    pruned: list[str]
    skipped: list[str]
    estimates: "Sequence[Estimate]" = ()


@dataclass(frozen=True, kw_only=True)
class CompileSkill(MirrorOptions, TeamOptions, Build[CompiledSkills]):
    sources: Annotated[
        Paths | None, Flag("Skill folders, .md or .txt files, folders of either, or -.", "[SOURCE]...", True)
    ] = field(default=None, kw_only=False)
    out: Annotated[PathLike, Flag("The skill library to create or add to.")]
    system_file: Annotated[PathLike | None, Flag("A plain system prompt to compile.")] = None
    tools: Annotated[PathLike | None, Flag("The agent's tools: OpenAI, Anthropic, MCP or Pydantic.")] = None
    examples: Annotated[Paths | None, Flag("Conversations or logs to learn from.", "PATH...")] = None
    outcomes: Annotated[PathLike | None, Flag("Which of the examples failed, if they do not say.")] = None
    teacher: Annotated[ModelName | None, Flag("Writes the examples; at --base-url if given.", "MODEL")] = None
    max_bytes: Annotated[int, Flag("With more room, it tries more slots and a LoRA.")] = MAX_BYTES
    pin: Annotated[Texts | None, Flag("A heading or phrase that stays text; repeatable.", "TEXT")] = None
    signatures: Annotated[bool, Flag("Keep the names of tools and arguments as text.")] = False
    rounds: Annotated[int | None, Flag("Above 1, an agent also trains on its own mistakes.")] = None
    dry_run: Annotated[bool, Flag("Check the inputs, and estimate time and memory.")] = False
    prompts: Annotated[PathLike | None, Flag("Question records to train on.")] = None
    train_reader: Annotated[bool, Flag("Train the reader with all the library's skills.")] = False
    prune: Annotated[bool, Flag("Drop every skill whose source is gone, given or not.")] = False
    min_fidelity: Annotated[float | None, Flag("Fail, and write nothing, below this.")] = None
    keys: Annotated[str | None, Flag("Pick skills with the encoder (default) or the model.")] = None
    steps: Annotated[int | None, Flag("Training steps. Default: by device.")] = None
    batch_size: Annotated[int | None, Flag("Prompts a step; lower it if memory runs out.")] = None
    max_prompts: Annotated[int | None, Flag("Prompts to use or write for each skill.")] = None
    held_out_prompts: Annotated[int | None, Flag("Of those, how many to measure on. Default: 15 %.")] = None
    reply_tokens: Annotated[int | None, Flag("Longest reply to train on.")] = None
    learning_rate: Annotated[float | None, Flag("Peak rate for the memory.")] = None
    form: Annotated[str, Flag("auto: what fails stays text. Or compiled, hybrid or lora.")] = "auto"
    team_steps: Annotated[int | None, Flag("Steps through the team. Default: half of --steps.")] = None

    @property
    def target(self) -> Path:
        return Path(self.out)

    def _staleness(self, context: BuildContext) -> Staleness:
        from agentmem_compilers.skill.build import FidelityError, current_result, require_fidelity
        from agentmem_compilers.skill.plan import plan_build

        # However many skills have left, the answer of a check is that the library is stale.
        dropping = replace(self, drop_missing=self.drop_missing or not self.keep_missing)
        plan = plan_build(dropping._settings(context.progress), context.progress)
        for job in plan.unsearched:
            fate = "the next build searches it, and compiles it again if it finds one"
            context.progress(Note(f"{job.name} may hold people's names; {fate}", warning=True))
        result, stale = current_result(plan), sorted([job.name for job in plan.stale] + plan.pruned)
        staleness = Staleness(stale and (plan.conflict or ", ".join(stale)), record_of(result) | {"stale": stale})
        try:
            require_fidelity(result, self.min_fidelity)
        except FidelityError as error:
            return replace(staleness, failed_gate=error)
        return staleness

    def _build(self, context: BuildContext) -> CompiledSkills:
        from agentmem_compilers.skill.build import FidelityError, run_plan
        from agentmem_compilers.skill.plan import plan_build

        plan = plan_build(self._settings(context.progress), context.progress)
        context.read.extend([*plan.read, *self.roles_files])
        if self.dry_run:
            from agentmem_compilers.skill.estimate import estimate_build

            return CompiledSkills([], [], plan.skipped, estimate_build(plan, context.progress))
        try:
            result = run_plan(replace(plan, unsearched=[]) if self.check else plan, context.progress)
        except FidelityError as error:
            _report(error.result, context.progress)
            raise
        _report(result, context.progress)
        return CompiledSkills(result.skills, result.pruned, result.skipped)

    def _settings(self, progress: Progress) -> CompileSettings:
        team = self.team_settings(self.encoding)
        if team and team.kind == "text":  # it may come from a config file that all commands share
            progress(Note("a text team's roles are single agents, so the skill is compiled as for one"))
            team = None
        return CompileSettings(
            sources=as_paths(self.sources),
            out=self.target,
            prompts=as_path(self.prompts),
            train_reader=self.train_reader,
            prune=self.prune,
            force=self.force,
            min_fidelity=self.min_fidelity,
            keys=self.keys,
            steps=self.steps,
            batch_size=self.batch_size,
            max_prompts=self.max_prompts,
            reply_tokens=self.reply_tokens,
            learning_rate=self.learning_rate,
            seed=self.seed,
            encoding=self.encoding,
            skip_bad=self.skip_bad,
            # With a teacher, the server is the teacher's.
            models=(replace(self, base_url=None) if self.teacher else self).models,
            form=self.form,
            team=team,
            team_steps=self.team_steps,
            system_file=as_path(self.system_file),
            tools=as_path(self.tools),
            examples=as_paths(self.examples),
            outcomes=as_path(self.outcomes),
            teacher=as_name(self.teacher),
            teacher_url=self.base_url if self.teacher else None,
            pin=as_texts(self.pin),
            max_bytes=self.max_bytes,
            rounds=self.rounds,
            signatures=self.signatures,
            held_out_prompts=self.held_out_prompts,
            mirror=self.mirror,
        )


@taking(CompileSkill)
def compile_skill(build: CompileSkill) -> CompiledSkills:
    """Compile skills, or an agent's prompt and tools, into 9,600 bytes each. If nothing changed, no model loads.

    Returns:
        `skills`, `pruned` and `skipped`. Each skill has a `name`, `path`, `bytes`, `fidelity`, `status` and `report`.

    Example:
        built = agentmem.compile_skill("skills/shop-support", out="lib")
        print(built.skills[0].bytes, built.skills[0].fidelity)
    """
    return build.make(build.reporter)


def record_of(result: "CompiledSkills | BuildResult") -> dict[str, object]:
    """As `compile-skill --json` prints it."""
    skills = [{**skill.report, **{k: v for k, v in vars(skill).items() if k != "report"}} for skill in result.skills]
    return {"skills": skills, "pruned": result.pruned, "skipped": result.skipped}


def _report(result: "BuildResult", progress: Progress) -> None:
    for skill in result.skills:
        for note in _notes_on(skill):
            progress(replace(note, text=f"{skill.name}: {note.text}"))
    for name in result.pruned:
        progress(Note(f"{name}: pruned, because its source is gone"))


def _notes_on(skill: "SkillResult") -> Iterator[Note]:
    if skill.report.get("ignored_as_text"):
        advice = "so there is little to compile; reword it, add examples, or use a larger --model"
        yield Note(f"the model mostly ignores this skill even as text, {advice}", warning=True)
    if lost := skill.report.get("lost_values"):
        yield Note(f"exact values that did not survive: {', '.join(lost)}", warning=True)
    if skill.status != "unchanged":
        yield from map(Note, _summary(skill))
    if team := skill.report.get("team"):
        figures = f"{team['fidelity']:.2f}, from {team['fidelity_before']:.2f} before training in it"
        advice = "; compare it with one compiled without --team" * (team["fidelity"] < team["fidelity_before"])
        yield Note(f"fidelity in the team is {figures}{advice}", warning=bool(advice))


def _summary(skill: "SkillResult") -> list[str]:
    """Lines on the sections that stay text, and on how well an agent calls its tools, compiled and as text."""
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
