"""Import paths of an earlier release. The code is in `agentmem_compilers.documents`."""
