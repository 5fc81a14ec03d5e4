"""A fact store: a ledger of every fact, a collection of those that the model lacks, and its adapters."""

from agentmem_stores.artifact_kinds import FACT_STORE

KIND = FACT_STORE
