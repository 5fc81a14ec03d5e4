"""`agentmem.extract_guidelines`"""

from typing import TYPE_CHECKING

from agentmem_compilers.guidelines.job import ExtractGuidelines
from agentmem_compilers.jobs.keywords import taking

if TYPE_CHECKING:
    from agentmem_compilers.guidelines.build import ExtractResult


@taking(ExtractGuidelines)
def extract_guidelines(build: ExtractGuidelines) -> "ExtractResult":
    """Learn guidelines from the logs that an agent already writes.

    Returns:
        Counts of the `episodes` read, the store's `guidelines`, those `added`, and `model_calls`; and `skipped`.

    Example:
        learned = agentmem.extract_guidelines("logs/", out="rules", no_model=True)
        print(learned.guidelines, "guidelines from", learned.episodes, "runs")
    """
    return build.make(build.reporter)
