"""Memory from conversations: keeping turns, and writing facts from them."""
