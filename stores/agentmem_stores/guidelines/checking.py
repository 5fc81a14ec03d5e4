from agentmem_stores.guidelines.upkeep import check_store as check_store  # MOVED
from agentmem_stores.guidelines.upkeep import describe_store as describe_store  # MOVED
from agentmem_stores.guidelines.upkeep import episode_places as episode_places  # MOVED
