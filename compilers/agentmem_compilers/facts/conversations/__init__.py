"""Memory from conversations: keeping turns, finding them again, and writing facts from them."""
