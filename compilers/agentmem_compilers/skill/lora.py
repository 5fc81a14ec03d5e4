from agentmem_compilers.skill.model.lora import Lora as Lora  # MOVED
from agentmem_compilers.skill.model.lora import new_lora as new_lora  # MOVED
