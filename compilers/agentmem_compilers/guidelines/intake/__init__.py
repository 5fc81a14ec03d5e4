"""From log files to stored episodes: which run it is, what is redacted, and what must not be learned."""
