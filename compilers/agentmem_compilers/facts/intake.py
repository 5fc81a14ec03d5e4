from agentmem_compilers.facts.routing.intake import read_facts as read_facts  # MOVED
