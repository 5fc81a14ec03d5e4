"""The fact lifecycle: keep only what the model lacks, then train that in."""
