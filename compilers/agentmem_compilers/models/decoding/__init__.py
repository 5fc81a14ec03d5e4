"""From prompts to replies: the scheduler, sampling, and graphs."""
