from agentmem_compilers.guidelines.attempting.evolve import EvolveSettings as EvolveSettings  # MOVED
from agentmem_compilers.guidelines.attempting.evolve import evolve as evolve  # MOVED
