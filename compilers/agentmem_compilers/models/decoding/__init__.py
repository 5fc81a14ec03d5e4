"""From prompts to replies: one scheduler, its batches, and sampling."""
