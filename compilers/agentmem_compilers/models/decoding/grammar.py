"""Moved."""

from agentmem_compilers.models.decoding.sampling import allowed_tokens as allowed_tokens  # MOVED
from agentmem_compilers.models.decoding.sampling import grammar_text as grammar_text  # MOVED
from agentmem_compilers.models.decoding.sampling import new_matcher as new_matcher  # MOVED
from agentmem_compilers.models.decoding.sampling import require_schema as require_schema  # MOVED
from agentmem_compilers.models.decoding.sampling import restricted as restricted  # MOVED
