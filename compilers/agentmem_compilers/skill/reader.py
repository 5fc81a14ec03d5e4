from agentmem_compilers.skill.model.reader import Reader as Reader  # MOVED
from agentmem_compilers.skill.model.reader import random_reader as random_reader  # MOVED
from agentmem_compilers.skill.model.reader import reader_layers as reader_layers  # MOVED
from agentmem_stores.skill_file import MEMORY_WIDTH as MEMORY_WIDTH  # MOVED
from agentmem_stores.skill_file import SLOTS as SLOTS  # MOVED
