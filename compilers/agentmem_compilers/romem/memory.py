from agentmem_compilers.romem.shared_memory import SharedMemory as SharedMemory  # MOVED
from agentmem_compilers.romem.shared_memory import open_memory as open_memory  # MOVED
