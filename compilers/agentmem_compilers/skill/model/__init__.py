"""The two ways in which a skill changes a model: a memory under the reader, or a LoRA."""
