"""Agents' logs: one small reader a format, and one episode type."""
