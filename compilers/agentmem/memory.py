"""`agentmem.Memory`"""

from agentmem_compilers.workflows.memory import Memory

__all__ = ["Memory"]
