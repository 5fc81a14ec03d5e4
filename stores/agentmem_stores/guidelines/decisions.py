from agentmem_stores.guidelines.playbook import give_feedback as give_feedback  # MOVED
