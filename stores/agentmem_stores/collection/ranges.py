from agentmem_stores.collection.records import in_range as in_range  # MOVED
