from agentmem_compilers.guidelines.attempting.evolve import evolve as evolve  # MOVED
from agentmem_compilers.guidelines.job import Evolve as EvolveSettings  # noqa: F401  # MOVED
