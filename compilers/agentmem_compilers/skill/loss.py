# ruff: noqa
from agentmem_compilers.skill.training.distillation import fidelity as fidelity  # MOVED
from agentmem_compilers.skill.training.distillation import TokenScores as Scores  # MOVED
