"""Tools that a model may call: their definitions, their schemas, and conversations that use them."""
