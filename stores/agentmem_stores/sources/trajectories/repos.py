from agentmem_stores.sources.trajectories.logs import repo_name as repo_name  # MOVED
