"""agentmem's compiled skills inside vLLM. errors.py, hashing.py and identity.py are links to agentmem's own files."""
