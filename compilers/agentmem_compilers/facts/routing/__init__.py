"""`route` and `migrate`: facts enter the ledger, and only those that the model lacks stay searchable."""
