"""Moved."""

from agentmem_compilers.agent.agent import Budget as Budget  # MOVED
