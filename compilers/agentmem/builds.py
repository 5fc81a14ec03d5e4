"""Each build as a function, which has its command's name and takes its flags as keywords."""

from collections.abc import Callable
from typing import Any, ParamSpec

from agentmem_compilers.documents.job import EncodeDocs
from agentmem_compilers.facts.consolidation.job import Consolidate
from agentmem_compilers.facts.routing.job import Route
from agentmem_compilers.guidelines.job import ExtractGuidelines
from agentmem_compilers.jobs.build import Build, Result
from agentmem_compilers.jobs.keywords import taking
from agentmem_compilers.memorilla.job import BuildMemorilla
from agentmem_compilers.romem.job import TrainRomem
from agentmem_compilers.skill.job import CompileSkill

P = ParamSpec("P")


def _function(name: str, build: Callable[P, Build[Any, Result]]) -> Callable[P, Result]:
    def run(job: Build[Any, Result]) -> Result:
        return job.make(job.reporter)

    run.__name__ = run.__qualname__ = name
    run.__doc__ = build.__doc__
    return taking(build)(run)


compile_skill = _function("compile_skill", CompileSkill)
encode_docs = _function("encode_docs", EncodeDocs)
build_memorilla = _function("build_memorilla", BuildMemorilla)
route = _function("route", Route)
consolidate = _function("consolidate", Consolidate)
extract_guidelines = _function("extract_guidelines", ExtractGuidelines)
train_romem = _function("train_romem", TrainRomem)
