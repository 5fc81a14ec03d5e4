from agentmem_stores.sources.sections import Findings as Findings  # MOVED
