"""Turning log files into stored episodes: identifying each run, redacting it, and withholding unsafe steps."""
