"""From files to a document store: `encode-docs`."""
