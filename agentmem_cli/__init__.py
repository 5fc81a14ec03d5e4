"""The agentmem command: flags, progress, tables and exit codes."""
