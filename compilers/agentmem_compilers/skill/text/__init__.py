"""A skill's text, without torch: its parts and exact values, its prompts, and looking it up."""
