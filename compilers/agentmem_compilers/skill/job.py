"""`compile-skill`: planning it, running it, and what it prints."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

from agentmem_compilers.jobs.build import Build, BuildContext, Table
from agentmem_compilers.progress import Note
from agentmem_compilers.skill.options import CompiledSkills, CompileOptions, Estimate, SkillResult
from agentmem_compilers.skill.reports import shortened

if TYPE_CHECKING:
    from agentmem_compilers.skill.plan import SkillPlan


class CompileSkill(CompileOptions, Build["SkillPlan", CompiledSkills]):
    """Compile skills, or an agent's prompt and tools, into 9,600 bytes each. If nothing changed, no model loads.

    A training option that is left at None gets a default that suits the device.

    Returns:
        `skills`, `pruned` and `skipped`. Each skill has a `name`, `path`, `bytes`, `fidelity`, `status` and `report`.

    Example:
        built = agentmem.compile_skill("skills/shop-support", out="lib")
        print(built.skills[0].bytes, built.skills[0].fidelity)
    """

    example = (
        "agentmem compile-skill skills/ --out lib --min-fidelity 0.6\n"
        "agentmem compile-skill --system-file prompt.txt --tools tools.json --examples logs/ --out lib"
    )
    usual_flags = ("--out", "--system-file", "--tools", "--examples", "--prompts", "--min-fidelity", "--model")

    def plan(self, context: BuildContext) -> "SkillPlan":
        from agentmem_compilers.skill.plan import plan_build

        return plan_build(self, context)

    def run(self, plan: "SkillPlan", context: BuildContext) -> CompiledSkills:
        if self.dry_run:
            from agentmem_compilers.skill.estimate import estimate_build

            return CompiledSkills([], [], plan.skipped, estimate_build(plan, context.progress), is_dry_run=True)
        from agentmem_compilers.skill.build import run_plan

        return run_plan(plan, context.progress)

    def summary(self, result: CompiledSkills) -> Iterator[Table | Note]:
        if not self.dry_run:
            header = ("skill", "status", "bytes", "fidelity", "path", "form", "tokens saved")
            yield Table(header, [*map(_skill_row, result.skills)])
        elif result.estimates:
            rows = [(each.name, shortened(statement)) for each in result.estimates for statement in each.statements]
            yield Table(("skill", "statement, which stays text unless it is shown to be learned"), rows)
            yield Table(
                ("skill", "prompts", "sizes to try", "minutes", "memory, GB"), [*map(_estimate_row, result.estimates)]
            )
        else:
            yield Note(f"{self.out} is up to date, so a build would do nothing")


def _skill_row(skill: SkillResult) -> tuple[object, ...]:
    text_tokens, form = skill.report.get("text_tokens"), skill.report.get("form", "compiled")
    saved = f"{skill.report.get('tokens_saved', text_tokens):,} of {text_tokens:,}" if text_tokens else "-"
    return skill.name, skill.status, f"{skill.bytes:,}", f"{skill.fidelity:.2f}", skill.path, form, saved


def _estimate_row(estimate: Estimate) -> tuple[object, ...]:
    minutes, gigabytes = f"{estimate.seconds / 60:.1f}", f"{estimate.memory_bytes / 1e9:.1f}"
    return estimate.name, f"{estimate.prompts:,}", ", ".join(estimate.sizes), minutes, gigabytes
