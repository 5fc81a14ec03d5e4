"""Keeping a store current from a coding agent's own hooks, which Claude Code and Codex call alike."""
