# TEMPORARY: until the last importer has switched.
# mypy: ignore-errors
# ruff: noqa
from types import SimpleNamespace

from agentmem_compilers.skill.training.team import TeamStudent


def Teamwork(team, reader, size):
    return SimpleNamespace(in_team=lambda memory, alone: TeamStudent(team, reader, memory.numpy()).in_team(alone, size))
