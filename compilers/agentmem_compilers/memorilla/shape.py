from agentmem_compilers.memorilla.module_file import Shape as Shape  # MOVED
