"""Records in SQLite, their vectors in immutable safetensors shards, and a FAISS index derived from those."""
