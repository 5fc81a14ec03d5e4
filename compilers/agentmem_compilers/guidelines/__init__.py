"""Guidelines from agents' logs: extracting, keeping, evolving and delivering them."""
