from agentmem_stores.collection.writing import make_private as make_private  # MOVED
