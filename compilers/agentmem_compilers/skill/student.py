# TEMPORARY: until the last importer has switched.
# mypy: ignore-errors
# ruff: noqa
from agentmem_compilers.skill.training.distillation import prepare_examples as prepare_examples  # MOVED
from agentmem_compilers.skill.training import distillation, students


def score(decoder, reader, memory, examples):
    student = students.SlotStudent(decoder, reader, memory.detach().cpu().numpy())
    student.module = [memory]
    return distillation.score(student, examples)
