from agentmem_stores.sources.trajectories.episode import is_breakdown as is_breakdown  # MOVED
from agentmem_stores.sources.trajectories.episode import reads_as_failure as reads_as_failure  # MOVED
from agentmem_stores.sources.trajectories.episode import status_fields as status_fields  # MOVED
