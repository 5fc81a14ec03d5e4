from agentmem_compilers.skill.training.text_course import cached_token_budget as cached_token_budget  # MOVED
