"""Moved."""

from agentmem_compilers.models.hub import ModelFiles as ModelFiles  # MOVED
from agentmem_compilers.models.hub import find_on_disk as find_on_disk  # MOVED
from agentmem_compilers.models.hub import has_other_weights as has_other_weights  # MOVED
from agentmem_compilers.models.hub import locate as locate  # MOVED
from agentmem_compilers.models.hub import pinned as pinned  # MOVED
from agentmem_compilers.models.hub import require_same_model as require_same_model  # MOVED
