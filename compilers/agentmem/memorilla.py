"""`agentmem.build_memorilla`"""

from agentmem_compilers.jobs.keywords import taking
from agentmem_compilers.memorilla.job import BuildMemorilla, ModuleResult


@taking(BuildMemorilla)
def build_memorilla(build: BuildMemorilla) -> ModuleResult:
    """Train or import a module that reads a store's documents as soft tokens.

    Returns:
        Its `path`, `parameters`, `bytes` and `status`, and a `report` with the held-out scores beside their controls.

    Example:
        module = agentmem.build_memorilla("docs", out="module.safetensors")
        print(module.report["control"])
    """
    return build.make(build.reporter)
