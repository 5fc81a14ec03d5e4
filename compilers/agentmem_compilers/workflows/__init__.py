"""Jobs that run the agent."""
