"""Reads agents' logs. Each format has a small reader, and all of them produce an `Episode`."""
