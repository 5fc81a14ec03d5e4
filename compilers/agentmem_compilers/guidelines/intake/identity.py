from agentmem_compilers.guidelines.intake.episodes import identify as identify  # MOVED
