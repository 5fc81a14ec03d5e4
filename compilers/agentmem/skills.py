"""`agentmem.compile_skill`"""

from agentmem_compilers.jobs.keywords import taking
from agentmem_compilers.skill.job import CompiledSkills, CompileSkill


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
