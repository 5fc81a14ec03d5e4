from agentmem_compilers.skill.model.reader import SkillHooks as SkillHooks  # MOVED
