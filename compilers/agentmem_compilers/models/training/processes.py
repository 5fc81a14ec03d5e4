"""Moved."""

from agentmem_compilers.models.processes import P as P  # MOVED
from agentmem_compilers.models.processes import T as T  # MOVED
from agentmem_compilers.models.processes import average as average  # MOVED
from agentmem_compilers.models.processes import from_leader as from_leader  # MOVED
from agentmem_compilers.models.processes import in_every_process as in_every_process  # MOVED
from agentmem_compilers.models.processes import in_shared_call as in_shared_call  # MOVED
from agentmem_compilers.models.processes import local_gpu as local_gpu  # MOVED
from agentmem_compilers.models.processes import local_shard as local_shard  # MOVED
from agentmem_compilers.models.processes import rank_and_size as rank_and_size  # MOVED
from agentmem_compilers.models.processes import reopens as reopens  # MOVED
from agentmem_compilers.models.processes import run_launched as run_launched  # MOVED
from agentmem_compilers.models.processes import spread as spread  # MOVED
