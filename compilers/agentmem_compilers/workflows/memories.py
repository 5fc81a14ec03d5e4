from agentmem_compilers.facts.folder import FactFolder as Memories  # MOVED  # noqa: F401
