from agentmem_compilers.skill.job import SkillRecipe as Recipe  # noqa: F401  # MOVED
