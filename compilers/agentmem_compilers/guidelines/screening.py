from agentmem_compilers.guidelines.delivery.deliverer import waiting_notes as waiting_notes  # MOVED
