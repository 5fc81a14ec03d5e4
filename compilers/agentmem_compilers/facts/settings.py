from agentmem_compilers.facts.routing.job import Route as RouteSettings  # MOVED  # noqa: F401
