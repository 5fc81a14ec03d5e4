from agentmem_compilers.facts.routing.build import route_intake as route_facts  # MOVED  # noqa: F401
from agentmem_compilers.facts.routing.build import route_intake as route_intake  # MOVED
