from agentmem_stores.sources.tools.schemas import Schema as Schema  # MOVED
from agentmem_stores.sources.tools.schemas import in_schema_order as in_schema_order  # MOVED
from agentmem_stores.sources.tools.schemas import resolved as resolved  # MOVED
from agentmem_stores.sources.tools.schemas import rewritten as rewritten  # MOVED
from agentmem_stores.sources.tools.schemas import standard_parameters as standard_parameters  # MOVED
