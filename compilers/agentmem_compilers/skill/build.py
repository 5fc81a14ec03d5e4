"""Building a skill library: compile what is stale, apply the gate, and commit everything at once."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from agentmem_compilers.models.runtime import ROLES, Runtime
from agentmem_compilers.models.settings import ModelSettings
from agentmem_compilers.progress import Progress, silent
from agentmem_compilers.skill.clearing import with_stand_ins
from agentmem_compilers.skill.output import BuildOutput, commit_output
from agentmem_compilers.skill.plan import Plan, plan_build
from agentmem_compilers.skill.settings import CompileSettings
from agentmem_compilers.skill.source import require_models
from agentmem_stores.atomic import require_writable
from agentmem_stores.errors import GateError
from agentmem_stores.skill_file import CompiledSkill
from agentmem_stores.skill_library import skill_path, source_hash
from agentmem_stores.staleness import require_replaceable


@dataclass(frozen=True)
class SkillResult:
    """The outcome of a build for one skill.

    `status` is compiled, unchanged, or unwritten when a gate failed. `report` has the other measurements.
    """

    name: str
    path: Path
    bytes: int
    fidelity: float
    status: str
    uncompiled: tuple[str, ...]
    report: Mapping[str, Any]


@dataclass(frozen=True)
class BuildResult:
    skills: list[SkillResult]
    pruned: list[str]
    skipped: list[str]


class FidelityError(GateError):
    """A skill's fidelity is under `min_fidelity`. The library was left as it was; `result` has the measurements."""

    def __init__(self, message: str, result: BuildResult) -> None:
        super().__init__(message)
        self.result = result


def compile_skills(settings: CompileSettings, progress: Progress = silent) -> BuildResult:
    """Bring the library at `settings.out` up to date. If nothing changed, no model is loaded."""
    return run_plan(plan_build(settings, progress), progress)


def run_plan(plan: Plan, progress: Progress = silent) -> BuildResult:
    """Carry out a plan. On any error, the library stays as it was."""
    require_replaceable(plan.conflict, plan.settings.force)
    output = BuildOutput()
    if plan.stale or plan.unsearched:
        require_writable(plan.settings.out)
        with Runtime(student_models(plan), progress, training=True) as runtime:
            if plan.stale:
                _check_inputs(plan, runtime)
            plan = _with_stand_ins(plan, runtime)
            if plan.stale:
                from agentmem_compilers.skill.produce import produce

                if not plan.new_reader:  # the plan could not check a model that was yet to be downloaded
                    require_models(plan.library, runtime)
                output = produce(plan, runtime)
    require_fidelity(replace(_result(plan, output, "unwritten"), pruned=[]), plan.settings.min_fidelity)
    commit_output(plan, output)
    return _result(plan, output, "compiled")


def _check_inputs(plan: Plan, runtime: Runtime) -> None:
    """Refuse what can be refused before any weights load."""
    runtime.files("model")  # a missing model is reported before torch is imported
    from agentmem_compilers.skill.produce import check_lengths

    check_lengths(plan, runtime)


def _with_stand_ins(plan: Plan, runtime: Runtime) -> Plan:
    """Give stand-ins to the jobs that will be trained on or stored.

    A skill that an earlier release built stays as it is, unless it turns out to have been trained on a name.
    """
    with Runtime(runtime.settings, runtime.progress) as searching:  # its recogniser is freed before training
        jobs = {job.name: with_stand_ins(job, searching) for job in plan.stale + plan.unsearched}
    changed = [
        job for job in plan.unsearched if source_hash(jobs[job.name].files) != plan.library.skills[job.name].source_hash
    ]
    return replace(
        plan,
        given=[jobs.get(job.name, job) for job in plan.given],
        stale=[jobs[job.name] for job in plan.stale + changed],
        unsearched=[],
    )


def current_result(plan: Plan) -> BuildResult:
    """Report on the skills that are already up to date."""
    stale = {job.name for job in plan.stale}
    current = [job for job in plan.given if job.name not in stale]
    return _result(replace(plan, given=current, stale=[], pruned=[]), BuildOutput(), "")


def require_fidelity(result: BuildResult, minimum: float | None) -> None:
    if weak := [f"{skill.name} {skill.fidelity:.3f}" for skill in result.skills if skill.fidelity < (minimum or 0)]:
        raise FidelityError(f"under --min-fidelity {minimum}: {', '.join(weak)}; the library was not changed", result)


def student_models(plan: Plan) -> ModelSettings:
    """Return the model settings, with the library's models filled in where the user named none."""
    models = plan.settings.models
    model, encoder = (getattr(models, role) or plan.library.location(role) for role in ROLES)
    return replace(models, model=model, encoder=encoder, allow_model_mismatch=False)


def _result(plan: Plan, output: BuildOutput, new_status: str) -> BuildResult:
    results = []
    for name, job in {job.name: job for job in plan.given + plan.stale}.items():
        is_new = name in output.skills
        skill: CompiledSkill = output.skills[name] if is_new else plan.library.skills[name]
        report = output.reports[name] if is_new else plan.library.report(name)
        path, status = plan.settings.out / skill_path(name), new_status if is_new else "unchanged"
        results.append(SkillResult(name, path, skill.artifact.size, skill.fidelity, status, job.left_out, report))
    return BuildResult(results, plan.pruned, plan.skipped)
