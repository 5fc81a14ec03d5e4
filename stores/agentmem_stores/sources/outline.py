from agentmem_stores.sources.sections import TRAIL_SEPARATOR as TRAIL_SEPARATOR  # MOVED
from agentmem_stores.sources.sections import Outline as Outline  # MOVED
