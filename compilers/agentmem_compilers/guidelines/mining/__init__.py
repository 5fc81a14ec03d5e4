"""Finding advice in episodes with code alone, without a model."""
