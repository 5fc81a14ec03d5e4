# TEMPORARY: until the last importer has switched.
# mypy: ignore-errors
# ruff: noqa
from types import SimpleNamespace

from agentmem_compilers.skill.training.compiler import retrained_as_lora


def retrained(job, library, runtime):
    trained, checkpoints = retrained_as_lora(library, job[0], runtime, **job[1])
    return SimpleNamespace(**vars(trained), lora=trained.weights.lora, checkpoints=checkpoints)
