from agentmem_compilers.skill.training.distillation import TeacherOutput as TeacherOutput  # MOVED
from agentmem_compilers.skill.training.teacher import run_teacher as run_teacher  # MOVED
