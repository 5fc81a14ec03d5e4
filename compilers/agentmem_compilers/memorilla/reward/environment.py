from agentmem_compilers.memorilla.reward.games import Turn as Turn  # MOVED
