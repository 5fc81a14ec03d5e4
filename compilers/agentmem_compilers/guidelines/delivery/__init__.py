"""Giving guidelines to an agent: within a budget, for one task, or as files."""
