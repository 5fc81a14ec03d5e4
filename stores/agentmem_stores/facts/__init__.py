"""A fact store: a ledger of every fact, a collection of those that the model lacks, and its adapters."""

KIND = "fact-store"
