"""Reads agents' logs. `formats` picks a reader for each record, and every reader produces an `Episode`."""
