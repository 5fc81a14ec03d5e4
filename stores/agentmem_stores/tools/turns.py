from agentmem_stores.sources.messages import calls_of as calls_of  # MOVED
