from agentmem_compilers.memorilla.module import SoftReader as SoftReader  # MOVED
