# TEMPORARY: until the last importer has switched.
# mypy: ignore-errors
# ruff: noqa
fit_memories = None
