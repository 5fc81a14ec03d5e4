"""Moved."""

from agentmem_compilers.agent.setup import LiveMemories as LiveMemories  # MOVED
from agentmem_compilers.agent.setup import open_live as open_live  # MOVED
