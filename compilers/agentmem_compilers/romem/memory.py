from agentmem_compilers.romem.shared_memory import SharedMemory as SharedMemory  # MOVED
