"""Memory shared between models (RoMem): a write operator, a read operator, and a map from profiles to prefixes."""
