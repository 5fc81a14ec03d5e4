"""Turning a run into a stored episode: identifying it, redacting it, and withholding unsafe steps."""
