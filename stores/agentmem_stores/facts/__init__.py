"""A fact store: a ledger of every fact, a searchable layer of the facts that the model lacks, and LoRA adapters."""

from agentmem_stores.artifact_kinds import ARTIFACT_KINDS, FACT_STORE

KIND = FACT_STORE
FORMAT = ARTIFACT_KINDS[KIND].format
