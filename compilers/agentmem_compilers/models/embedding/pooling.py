"""Moved."""

from agentmem_compilers.models.embedding.encoder import mean_hidden_states as mean_hidden_states  # MOVED
