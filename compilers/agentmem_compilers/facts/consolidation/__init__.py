"""`consolidate`: training the searchable facts into an adapter."""
