from agentmem_compilers.models.everyday import everyday_prompts as everyday_prompts  # MOVED
