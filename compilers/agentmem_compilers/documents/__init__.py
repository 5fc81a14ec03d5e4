"""Documents as text: from files to a store (`encode-docs`), and from its passages to a prompt."""

KIND = "document-store"
