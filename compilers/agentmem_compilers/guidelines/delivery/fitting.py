from agentmem_compilers.guidelines.delivery.project import fit_to_project as fit_to_project  # MOVED
