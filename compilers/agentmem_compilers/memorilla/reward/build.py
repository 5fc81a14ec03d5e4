from agentmem_compilers.memorilla.reward.policy import open_policy as open_policy  # MOVED
