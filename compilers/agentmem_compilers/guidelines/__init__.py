"""Guidelines from agents' logs: extracting, keeping, evolving and delivering them.

A log becomes episodes (`intake/`). Code (`mining/`) and a model (`asking/`) make findings of them, and `derive.py`
merges the findings into guidelines, which `delivery/` gives to an agent.
"""
