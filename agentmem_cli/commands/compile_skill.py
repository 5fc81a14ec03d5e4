"""agentmem compile-skill"""

from typing import TYPE_CHECKING

from agentmem.skills import CompiledSkills, CompileSkill, record_of
from agentmem_cli.building import run_build
from agentmem_cli.console import Reporter, emit_json, emit_table
from agentmem_cli.options import Output, with_groups
from agentmem_compilers.progress import Note

if TYPE_CHECKING:
    from agentmem_compilers.skill.build import SkillResult

EXAMPLE = (
    "agentmem compile-skill skills/ --out lib --min-fidelity 0.6\n"
    "agentmem compile-skill --system-file prompt.txt --tools tools.json --examples logs/ --out lib"
)
USUAL = ("--out", "--system-file", "--tools", "--examples", "--prompts", "--min-fidelity", "--model")


@with_groups
def command(*, build: CompileSkill, output: Output) -> None:
    """Compile skills, or an agent's prompt and tools, into 9,600 bytes each."""
    show = _show_estimates if build.dry_run else _show_skills
    run_build(build, output, lambda result: show(result, build, output))


def _show_estimates(result: CompiledSkills, build: CompileSkill, output: Output) -> None:
    estimates = result.estimates
    if output.json:
        totals = {
            "seconds": sum(estimate.seconds for estimate in estimates),
            "memory_bytes": max((estimate.memory_bytes for estimate in estimates), default=0),
        }
        emit_json({"dry_run": True, "skills": [*map(vars, estimates)], **totals, "skipped": result.skipped})
    elif estimates:
        rows = [
            (e.name, f"{e.prompts:,}", ", ".join(e.sizes), f"{e.seconds / 60:.1f}", f"{e.memory_bytes / 1e9:.1f}")
            for e in estimates
        ]
        emit_table(("skill", "prompts", "sizes to try", "minutes", "memory, GB"), rows)
    else:
        Reporter(output.quiet)(Note(f"{build.out} is up to date, so a build would do nothing"))


def _show_skills(result: CompiledSkills, _: CompileSkill, output: Output) -> None:
    if output.json:
        emit_json(record_of(result))
    else:
        emit_table(("skill", "status", "bytes", "fidelity", "path", "form", "tokens saved"), map(_row, result.skills))


def _row(skill: "SkillResult") -> tuple[object, ...]:
    text_tokens, form = skill.report.get("text_tokens"), skill.report.get("form", "compiled")
    saved = f"{skill.report.get('tokens_saved', text_tokens):,} of {text_tokens:,}" if text_tokens else "-"
    return skill.name, skill.status, f"{skill.bytes:,}", f"{skill.fidelity:.2f}", skill.path, form, saved
