# TEMPORARY: until the last importer has switched.
# mypy: ignore-errors
# ruff: noqa
from agentmem_compilers.skill.job import SkillRecipe as Recipe  # MOVED


def CompileSettings(sources, out, models, form, signatures=False, tools=None, **options):
    return options
