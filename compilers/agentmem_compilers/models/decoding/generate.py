"""Moved."""

from agentmem_compilers.models.decoding.local import LocalGenerator as LocalGenerator  # MOVED
from agentmem_compilers.models.decoding.local import decode as decode  # MOVED
