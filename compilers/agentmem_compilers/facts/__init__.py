"""The fact lifecycle: keep searchable only the facts that the model lacks, then train them into an adapter."""
