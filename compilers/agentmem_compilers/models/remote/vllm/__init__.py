"""Answering on a vLLM server that has our plugin."""
