"""`encode-docs`: from files to a document store."""

KIND = "document-store"
