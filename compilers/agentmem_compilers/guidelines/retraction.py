from agentmem_compilers.guidelines.editing import retract as retract  # MOVED
