from agentmem_compilers.facts.conversations.extraction import Write as Write  # MOVED
